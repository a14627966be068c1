"""The latency limits of MLPerf Inference's Server scenario, by its benchmarks' names."""

# TTFT and TPOT, from the mlperf.conf that is built into LoadGen 6.0.17.
_MILLISECONDS = {
    "llama2-70b": (2000, 200),
    "llama2-70b-interactive": (450, 40),
    "llama3.1-8b": (2000, 100),
    "llama3.1-8b-interactive": (500, 30),
    "llama3.1-405b": (6000, 175),
    "llama3.1-405b-interactive": (4500, 80),
    "mixtral-8x7b": (2000, 200),
    "deepseek-r1": (2000, 80),
    "deepseek-r1-interactive": (1500, 15),
    "gpt-oss-120b": (3000, 80),
    "gpt-oss-120b-interactive": (2000, 15),
}

PRESETS = {
    name: {"ttft_ms": float(ttft), "tpot_ms": float(tpot)}
    for name, (ttft, tpot) in _MILLISECONDS.items()
}
