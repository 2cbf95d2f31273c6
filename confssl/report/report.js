// Draws the visible tables and figures, fits them to the screen or the printed page, and saves them as files.
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const payload = document.getElementById("payload");
const bytes = Uint8Array.from(atob(payload.textContent), (character) => character.charCodeAt(0));
const items = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();

function getItem(element) {
  const [section, item] = element.closest("[data-item]").dataset.item.split(" ");
  return items[section][item];
}

const embedChart = (element, spec) =>
  vegaEmbed(element, structuredClone(spec), { mode: "vega-lite", renderer: "svg", actions: false, defaultStyle: false });

// Each step narrows the figure without shrinking its text. The style sheet scales down any remaining overflow.
async function fitChart(box, maxWidth) {
  const spec = structuredClone(getItem(box).spec);
  const plots = spec.concat ?? spec.vconcat ?? [spec.spec ?? spec];
  const measureOverflow = async () => {
    box.embedding?.finalize();
    box.embedding = await embedChart(box, spec);
    return box.querySelector("svg").getAttribute("width") - maxWidth;
  };
  let overflow = await measureOverflow();
  if (overflow > maxWidth / 10 && !spec.concat) {
    spec.config ??= {};
    spec.config.legend = { ...spec.config.legend, orient: "bottom", columns: maxWidth < 500 ? 2 : 4 };
    spec.config.legend.layout = { bottom: { direction: "vertical" } };
    overflow = await measureOverflow();
  }
  while (overflow > maxWidth / 10 && spec.columns > 1) {
    spec.columns = Math.max(Math.floor((1.1 * spec.columns * maxWidth) / (maxWidth + overflow)), 1);
    overflow = await measureOverflow();
  }
  if (overflow > 0 && !(spec.columns > 1) && plots.every((plot) => plot.width > 0)) {
    for (const plot of plots) plot.width = Math.max(plot.width - overflow, plot.width / 2.5);
    await measureOverflow();
  }
}

// A table that is too wide continues below with its labels repeated. If that does not fit, it becomes a list of records.
function fitTable(box, maxWidth) {
  const [table, ...copies] = box.children;
  for (const copy of copies) copy.remove();
  table.hidden = false;
  if (table.offsetWidth <= maxWidth + 1) return;
  const header = [...table.rows[0].cells];
  const widths = header.map((cell) => cell.getBoundingClientRect().width);
  const labels = [...widths.keys()].slice(0, box.dataset.labels);
  const fitsWidth = (columns) => columns.reduce((sum, column) => sum + widths[column], 0) <= maxWidth;
  const blocks = [[...labels]];
  for (let column = labels.length; column < widths.length; column++) {
    if (!fitsWidth([...blocks.at(-1), column])) blocks.push([...labels]);
    blocks.at(-1).push(column);
  }
  const asRecords = !blocks.every(fitsWidth);
  for (const columns of asRecords ? [[...widths.keys()]] : blocks) {
    const copy = box.appendChild(table.cloneNode(true));
    copy.classList.toggle("records", asRecords);
    for (const [cell, column] of queryAll("th, td", copy).map((cell) => [cell, cell.cellIndex])) {
      if (columns.includes(column)) cell.dataset.column = header[column].textContent;
      else cell.remove();
    }
  }
  table.hidden = true;
}

async function fitBox(box) {
  if (box.closest("details:not([open])") || box.fittedWidth === box.clientWidth) return;
  box.fittedWidth = box.clientWidth;
  try {
    await (box.matches(".chart") ? fitChart : fitTable)(box, box.fittedWidth);
  } catch (error) {
    box.textContent = `This could not be drawn: ${error.message}`;
    console.error(error);
  }
}

// One at a time, so that the findings can be read while a long report is still being drawn.
const boxes = [...queryAll(".table"), ...queryAll(".chart")];
let generation = 0;
async function fitAll() {
  const ownGeneration = ++generation;
  delete document.body.dataset.drawn;
  for (const box of boxes.filter((box) => !box.closest("details:not([open])"))) {
    await fitBox(box);
    if (box.matches(".chart")) await new Promise((resolve) => setTimeout(resolve));
    if (ownGeneration !== generation) return;
  }
  document.body.dataset.drawn = "all";
}

async function createFile(item, suffix) {
  // Without the byte order mark, Excel does not read CSV as UTF-8.
  if (item.files) return new Blob([suffix === "csv" && /[^\0-\x7f]/.test(item.files.csv) ? "\ufeff" : "", item.files[suffix]]);
  const { view, finalize } = await embedChart(document.createElement("div"), { ...item.spec, ...item.heading });
  const image = await (suffix === "svg" ? view.toSVG() : view.toCanvas(Number(payload.dataset.pngScale)));
  finalize();
  return suffix === "svg" ? new Blob([image], { type: "image/svg+xml" }) : new Promise((resolve) => image.toBlob(resolve));
}

async function saveItem({ currentTarget: button }) {
  const item = getItem(button);
  const href = URL.createObjectURL(await createFile(item, button.value));
  Object.assign(document.createElement("a"), { href, download: `${item.name}.${button.value}` }).click();
}

function revealSection(hash) {
  const section = document.getElementById(hash.slice(1));
  if (section?.matches(".section")) section.open = true;
  section?.scrollIntoView();
}

const menu = document.getElementById("contents");
const search = menu.querySelector("input");
search.addEventListener("input", () => {
  for (const entry of queryAll("li", menu)) entry.hidden = !entry.textContent.toLowerCase().includes(search.value.toLowerCase());
});
menu.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  menu.open = false;
  menu.firstElementChild.focus();
});
addEventListener("click", ({ target }) => {
  const link = target.closest('a[href^="#"]');
  if (link || !menu.contains(target)) menu.open = false;
  if (link) revealSection(link.hash);
});
for (const button of queryAll(".save button")) button.addEventListener("click", saveItem);
addEventListener("hashchange", () => revealSection(location.hash));
for (const type of ["resize", "toggle"]) addEventListener(type, () => document.body.matches(".paper") || fitAll(), true);

// Vega draws without timers, so this completes before the browser lays out the pages.
const openedForPrinting = [];
addEventListener("beforeprint", async () => {
  generation++;
  openedForPrinting.push(...queryAll("main details:not([open])"));
  for (const details of openedForPrinting) details.open = true;
  document.body.classList.add("paper");
  for (const box of boxes) await fitBox(box);
});
addEventListener("afterprint", () => {
  for (const details of openedForPrinting.splice(0)) details.open = false;
  document.body.classList.remove("paper");
  fitAll();
});

revealSection(location.hash);
fitAll();
