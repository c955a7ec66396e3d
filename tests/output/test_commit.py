import base64
import json
import tracemalloc

import numpy as np

from streamscale.output.commit import CommitPlan


def test_plan_round_trips_without_copying_scaler_tables():
    rng = np.random.default_rng(0)
    tables = {f'é"\\{index}': base64.b64encode(rng.bytes(2 << 20)).decode() for index in range(3)}
    scaler_data = json.dumps(tables, indent=2).encode()
    plan = CommitPlan("key", {"": "part"}, "scaler.json", scaler_data, overwrite=False, result=True)

    tracemalloc.start()
    chunks = plan.encode_chunks()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert CommitPlan.from_bytes(b"".join(chunks)) == plan
    assert peak_bytes < len(scaler_data) // 8
