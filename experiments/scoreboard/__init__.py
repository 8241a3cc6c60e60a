"""The benchmarks: `rows` lists them, `measures` and `peers` run them, and `tables` prints them."""
