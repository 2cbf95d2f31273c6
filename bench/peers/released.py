"""The released version's suite matrix as a cold command, on the released code and on this checkout.

With --out, both runs are kept in that directory, for `confssl compare`.
"""

from pathlib import Path

from bench.peers.common import ROOT, extract_release, parse_options, print_against_target, time_cold_run


def main() -> None:
    options = parse_options(__doc__, repeats=0, out="")
    arguments = ["--data", options.data.resolve(), "--dashboard", 0]
    arguments += ["--repeats", options.repeats] if options.repeats else []
    with extract_release() as released:
        matrix, seconds = next(released.rglob("suite.toml")).read_text(), {}
        for name, code in {"released": released, "current": ROOT}.items():
            # Numba compiles once after an install, which is not part of the comparison.
            time_cold_run(matrix, *arguments[:4], "--only", "apache", "--repeats", 1, code=code)
            output = ["--out", Path(options.out, name).resolve()] if options.out else []
            seconds[name] = time_cold_run(matrix, *arguments, *output, code=code)
            print(f"{name}: {seconds[name]:.1f} s on two workers", flush=True)
    print_against_target("time over the released version's", seconds["current"] / seconds["released"], maximum=1.2)


if __name__ == "__main__":
    main()
