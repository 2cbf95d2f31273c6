// Renders the run state that the scheduler serves. Names are inserted as text, never as markup.

const STATES = ["done", "reused", "failed", "running", "waiting"];
const HEARTBEAT_TIMEOUT_SECONDS = 30;
const MAX_NAMES = 6;
const DASHES = ["none", "6 3", "2 2", "8 3 2 3"];
const getElement = (id) => document.getElementById(id);
const formatNumber = (value, digits = 0) =>
  value == null ? "–" : value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const sumCounts = (counts) => STATES.reduce((sum, state) => sum + counts[state], 0);
const groupBy = (items, getKey) => [...Map.groupBy(items, getKey)];
const deduplicate = (values) => [...new Set(values)];
const createRemark = (text) => createElement("p", { className: "remark" }, text);
const formatNames = (names) =>
  names.slice(0, MAX_NAMES).join(", ") + (names.length > MAX_NAMES ? ` and ${names.length - MAX_NAMES} more` : "");

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function formatDuration(seconds) {
  const rounded = Math.round(seconds);
  return `${Math.floor(rounded / 60)}:${String(rounded % 60).padStart(2, "0")}`;
}

// Replaces only the nodes that differ, which preserves the scroll position, selection and focus.
function patchChildren(parent, expectedNodes) {
  expectedNodes.forEach((node, index) => {
    const current = parent.childNodes[index];
    if (!current) parent.append(node);
    else if (current.isEqualNode(node)) return;
    else if (current.cloneNode().isEqualNode(node.cloneNode())) patchChildren(current, [...node.childNodes]);
    else current.replaceWith(node);
  });
  while (parent.childNodes.length > expectedNodes.length) parent.lastChild.remove();
}
const setContent = (id, ...content) => patchChildren(getElement(id), [...createElement("div", {}, ...content).childNodes]);

function renderBar(counts) {
  const parts = STATES.filter((state) => counts[state]).map((state) => {
    const part = createElement("i", { className: state });
    part.style.flex = `${counts[state]} 0 2px`;
    return part;
  });
  return createElement("div", { className: "bar" }, ...parts);
}

function renderTable(className, caption, columns, rows) {
  const head = createElement("tr", {}, ...columns.map((name) => createElement("th", { scope: "col" }, createElement("div", {}, name))));
  const parts = [createElement("caption", {}, caption), createElement("thead", {}, head), createElement("tbody", {}, ...rows)];
  return createElement("div", { className: "scroll", tabIndex: 0 }, createElement("table", { className }, ...parts));
}

function renderGridCell(counts) {
  if (!counts) return createElement("td", { title: "no cells" }, "–");
  const ended = counts.done + counts.failed + counts.reused;
  const complete = ended === sumCounts(counts);
  const allFailed = counts.failed === sumCounts(counts);
  const mark = counts.running ? "▶ " : allFailed ? "✕ " : !complete || counts.failed ? "" : counts.done ? "✓ " : "↺ ";
  const failed = counts.failed && !allFailed ? [createElement("div", {}, `✕ ${formatNumber(counts.failed)}`)] : [];
  const text = `${mark}${formatNumber(ended)}/${formatNumber(sumCounts(counts))}`;
  const className = counts.failed ? "failed" : counts.running ? "running" : complete ? "ended" : "";
  const title = STATES.filter((state) => counts[state]).map((state) => `${formatNumber(counts[state])} ${state}`).join(", ");
  return createElement("td", { className, title }, text, ...failed, renderBar(counts));
}

function renderGrids(run) {
  return groupBy(run.groups, ([study]) => study).map(([study, groups]) => {
    const models = deduplicate(groups.map(([, , model]) => model));
    const rows = groupBy(groups, ([, dataset]) => dataset).map(([dataset, members]) => {
      const counts = new Map(members.map((group) => group.slice(2)));
      const mark = run.simulated.includes(dataset) ? [" ", createElement("small", {}, "(simulated)")] : [];
      const name = createElement("th", { scope: "row" }, createElement("div", {}, dataset, ...mark));
      return createElement("tr", {}, name, ...models.map((model) => renderGridCell(counts.get(model))));
    });
    return renderTable("grid", `Study ${study}`, ["Data set", ...models], rows);
  });
}

function renderLeaderboard(run) {
  if (run.leaderboard_error) return [createRemark(`The leaderboard could not be computed: ${run.leaderboard_error}`)];
  if (!run.leaderboard) return [createRemark(run.phase === "stopped" ? "confssl report ranks the cells that were saved." : "Computing the leaderboard.")];
  if (!run.leaderboard.length) return [createRemark("No models can be compared yet.")];
  const formatCaption = ({ study, model, mean_rank, error_ratio, wins, datasets, ...axes }) =>
    [`Study ${study}`, ...Object.entries(axes).filter(([, value]) => value != null).map((axis) => axis.join(" = "))].join(", ");
  const tables = groupBy(run.leaderboard, formatCaption).map(([title, members]) => {
    const best = Math.min(...members.map((row) => row.mean_rank ?? Infinity));
    const rows = members.map((row) => {
      const values = [formatNumber(row.mean_rank, 2), formatNumber(row.error_ratio, 3), formatNumber(row.wins), formatNumber(row.datasets)];
      const cells = [createElement("th", { scope: "row" }, row.model), ...values.map((value) => createElement("td", {}, value))];
      return createElement("tr", { className: row.mean_rank === best ? "leader" : "" }, ...cells);
    });
    return renderTable("ranks", title, ["Model", "Mean rank", "Error ratio", "Wins", "Data sets"], rows);
  });
  return run.simulated.length ? [...tables, createRemark(`Simulated data: ${formatNames(run.simulated)}.`)] : tables;
}

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function renderCurves({ title, x_title, y_title, points, linear_below, ticks }, colours) {
  const [left, right, top, bottom] = [56, 388, 10, 200];
  const xs = deduplicate(points.map((point) => point.x));
  const scaleX = (value) => left + ((right - left) * (value - xs[0])) / (xs.at(-1) - xs[0] || 1);
  const transform = (value) => Math.log1p(Math.min(value, ticks.at(-1)) / linear_below);
  const scaleY = (value) => bottom - ((bottom - top) * transform(value)) / transform(Infinity);
  const formatPoints = (members, key) => members.map((point) => `${scaleX(point.x).toFixed(1)},${scaleY(point[key]).toFixed(1)}`).join(" ");
  const createLabel = (text, anchor, position) => createSvgElement("text", { "text-anchor": anchor, ...position }, text);
  const xTicks = xs.filter((_, index) => (xs.length - 1 - index) % Math.ceil(xs.length / 6) === 0);
  const parts = [
    ...ticks.map((tick) => createSvgElement("line", { x1: left, x2: right, y1: scaleY(tick), y2: scaleY(tick), stroke: "#e3e8ed" })),
    ...ticks.map((tick) => createLabel(tick, "end", { x: left - 6, y: scaleY(tick) + 4 })),
    ...xTicks.map((value) => createLabel(formatNumber(value), "middle", { x: scaleX(value), y: bottom + 16 })),
    createLabel(x_title, "middle", { x: (left + right) / 2, y: bottom + 33 }),
    createLabel(y_title, "middle", { transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)` }),
  ];
  const legend = groupBy(points, (point) => point.model).map(([model, members], index) => {
    const stroke = colours[index % colours.length];
    const line = { stroke, fill: "none", "stroke-width": 2, "stroke-dasharray": DASHES[index % DASHES.length] };
    const withIntervals = members.filter((point) => point.low != null);
    parts.push(createSvgElement("polygon", { points: `${formatPoints(withIntervals, "high")} ${formatPoints(withIntervals.toReversed(), "low")}`.trim(), fill: stroke, opacity: 0.13 }));
    parts.push(createSvgElement("polyline", { points: formatPoints(members, "mean"), ...line }));
    const sample = createSvgElement("svg", { width: 26, height: 8 }, createSvgElement("line", { x2: 22, y1: 4, y2: 4, ...line }));
    return createElement("li", {}, sample, `${model}: ${formatNumber(members.at(-1).mean, 3)}`);
  });
  const plot = createSvgElement("svg", { viewBox: "0 0 400 240", role: "img", "aria-label": title }, ...parts);
  return createElement("figure", {}, createElement("figcaption", {}, title), plot, createElement("ul", {}, ...legend));
}

function renderFailures(run) {
  if (!run.failures.length) return [createRemark("None.")];
  const items = run.failures.map(({ model, reason, cell_count, datasets }) => {
    const subject = cell_count ? formatCount(cell_count, "cell") : "detail for the report";
    const details = createElement("span", { title: datasets.join(", ") }, `: ${subject} on ${formatNames(datasets)}`);
    return createElement("li", {}, createElement("b", {}, model), details, createElement("code", {}, reason));
  });
  const unlisted = run.failures.reduce((count, failure) => count - failure.cell_count, run.counts.failed);
  const rest = unlisted ? [createRemark(`${formatCount(unlisted, "more cell")} failed for other reasons, which are saved with the results.`)] : [];
  return [createElement("ul", { tabIndex: 0 }, ...items), ...rest];
}

function renderCounters(run, scheduler, isRunning) {
  const createCounter = (id, label, value) => createElement("div", {}, createElement("dt", {}, ...label), createElement("dd", { id }, value));
  const createLabel = (state) => [createElement("i", { className: state }), state[0].toUpperCase() + state.slice(1)];
  return [
    ...STATES.map((state) => createCounter(state, createLabel(state), formatNumber(run.counts[state]))),
    createCounter("workers", ["Workers"], formatNumber(scheduler.workers)),
    createCounter("elapsed", ["Elapsed"], formatDuration(run.elapsed_seconds)),
    createCounter("left", ["Time left"], isRunning && run.remaining_seconds != null ? `≈ ${formatDuration(run.remaining_seconds)}` : "–"),
  ];
}

function showNotice(text) {
  setContent("notice", text);
  getElement("notice").hidden = !text;
}

let phase = null;

function renderPage({ run, scheduler }) {
  phase = run.phase;
  const isUnresponsive = phase === "running" && scheduler.heartbeat_age > HEARTBEAT_TIMEOUT_SECONDS;
  const status = isUnresponsive ? "Not responding" : { running: "Running", finished: "Finished", stopped: "Stopped" }[phase];
  const ended = run.counts.done + run.counts.failed + run.counts.reused;
  document.title = `${Math.floor((100 * ended) / (sumCounts(run.counts) || 1))}% ${run.name} · confssl`;
  showNotice(isUnresponsive ? `This run has sent no update for ${formatDuration(scheduler.heartbeat_age)}. This is its last known state.` : "");
  setContent("name", run.name);
  setContent("phase", status + (run.counts.failed ? `, ${formatNumber(run.counts.failed)} failed` : ""));
  setContent("counts", ...renderCounters(run, scheduler, status === "Running"));
  setContent("bar", renderBar(run.counts));
  setContent("summary", run.summary);
  setContent("shared", run.shared.length ? `. Shared work that is running: ${formatNames(run.shared)}` : "");
  setContent("grids", ...renderGrids(run));
  setContent("leaderboard-title", phase === "finished" ? "Leaderboard" : "Leaderboard so far");
  setContent("leaderboard", ...renderLeaderboard(run));
  setContent("curves", ...run.curves.map((each) => renderCurves(each, run.colours)));
  getElement("curves-section").hidden = !run.curves.length;
  setContent("failures", ...renderFailures(run));
  for (const part of document.querySelectorAll(".dask")) part.hidden = !scheduler.has_plots;
}

// Dask's plots keep the scheduler busy, so they are loaded only while they are visible.
const visibleFrames = new Set();
function loadPlots() {
  for (const frame of document.querySelectorAll("iframe")) {
    if (document.hidden) frame.removeAttribute("src");
    else if (visibleFrames.has(frame) && !frame.src) frame.src = frame.dataset.src;
  }
}
const observer = new IntersectionObserver((changes) => {
  for (const change of changes) visibleFrames[change.isIntersecting ? "add" : "delete"](change.target);
  loadPlots();
});
for (const frame of document.querySelectorAll("iframe")) observer.observe(frame);
document.addEventListener("visibilitychange", loadPlots);

async function pollState() {
  if (!document.hidden) {
    const state = await fetch(`confssl.json${location.search}`)
      .then((response) => (response.status === 404 ? "unknown" : response.json()))
      .catch(() => "lost");
    if (state === "unknown") showNotice("This scheduler does not know this run. Use the link that the run printed.");
    else if (state === "lost") {
      showNotice("The scheduler has closed or cannot be reached. This is the run's last known state. --keep-open keeps a local dashboard after the run.");
      if (phase !== "finished" && phase !== "stopped") setContent("phase", "Disconnected");
    } else if (state.run) renderPage(state);
  }
  setTimeout(pollState, 1000);
}
pollState();
