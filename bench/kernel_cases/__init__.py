"""One module a kernel, each with CASES, prepare(case) and measure(case, prepared)."""
