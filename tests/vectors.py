"""Cases recorded from other libraries. tests/data/README.md says how."""

import json
import pathlib
import types

import numpy as np


def cases(file, *ops):
    """Named parameters for the cases of `ops`, with their arrays in float32."""

    def arrays(value):
        if isinstance(value, dict):
            return {name: arrays(entry) for name, entry in value.items()}
        return None if value is None else np.array(value, np.float32)

    found = []
    lines = (pathlib.Path(__file__).parent / "data" / f"{file}.jsonl").read_text().splitlines()
    for number, case in enumerate(map(json.loads, lines), 1):
        if case["op"] in ops:
            data = {
                name: arrays(case.get(name)) for name in ("inputs", "cotangent", "output", "grads")
            }
            fields = types.SimpleNamespace(op=case["op"], kwargs=case["kwargs"], **data)
            found.append((f"{case['op']}_{number}", fields))
    assert {case.op for _, case in found} == set(ops)
    return found
