"""Side-by-side comparisons with other tools. Run each as `python -m bench.peers.NAME`, most with `--data DIR`."""
