#!/usr/bin/python3 -B
"""hl-smi or nvidia-smi, by the name that it is called under: their CSV queries alone."""

import sys

sys.path.append("/opt/engines/lib/python3.11/site-packages")
from standin import HOST, is_busy

on_gaudi = sys.argv[0].endswith("hl-smi")
fields = (sys.argv[2] if on_gaudi else sys.argv[1].partition("=")[2]).split(",")
total, idle = (98304, 768) if on_gaudi else (81559, 0)
print(", ".join(f"{field} [MiB]" if "memory" in field else field for field in fields))
# hl-smi's rows come in no order.
for card in sorted(range(HOST["cards"]), reverse=on_gaudi):
    row = {
        "module_id" if on_gaudi else "index": card,
        "name": "HL-225" if on_gaudi else "NVIDIA H100 80GB HBM3",
        "driver_version": HOST["driver"],
        "memory.total": f"{total} MiB",
        "memory.used": f"{total if is_busy(card) else idle} MiB",
        "compute_cap": "9.0",
        "power.draw": "300.00 W",
        **dict.fromkeys(("temperature.gpu", "temperature.aip"), 60 + card),
        **dict.fromkeys(("utilization.gpu", "utilization.aip"), "90 %"),
        # Under the name of older drivers alone. The second card is too hot.
        "clocks_throttle_reasons.active": hex(0x20 * (card == 1)),
        "stats.violation.thermal": "0 nsec",
        "ecc.errors.uncorrected.volatile.total": 0,
        "mig.mode.current": "Disabled",
        "remapped_rows.pending": "No",
        "remapped_rows.failure": "Yes" if card in HOST.get("failed", ()) else "No",
    }
    if set(fields) - set(row):
        sys.exit("a field is not valid")
    print(", ".join(str(row[field]) for field in fields))
