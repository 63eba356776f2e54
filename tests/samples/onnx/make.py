"""Writes dumps.tar.xz: TensorProto files from onnx, and their values as .npy files.

Run `python -m tests.samples.onnx.make` in the repository's root, with onnx installed.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

TYPES = (
    "FLOAT DOUBLE FLOAT16 BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT4E2M1 COMPLEX64 BOOL "
    "INT4 UINT4 INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64"
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in ("raw", "typed", "external", "values", "others")}
        for folder in folders.values():
            folder.mkdir()
        for name in TYPES.split():
            code, numbers = getattr(onnx.TensorProto, name), np.arange(-7, 8).reshape(3, 5)
            numbers = np.abs(numbers) if name.startswith("U") else numbers if "INT" in name else numbers * 0.7
            array = numbers.astype(helper.tensor_dtype_to_np_dtype(code))
            np.save(folders["values"] / name, array if array.dtype.type.__module__ == "numpy" else array.astype("f4"))
            onnx.save_tensor(helper.make_tensor("y", code, array.shape, array), folders["typed"] / f"{name}.pb")
            onnx.save_tensor(tensor := numpy_helper.from_array(array, "y"), folders["raw"] / f"{name}.pb")
            external_data_helper.set_external_data(tensor, "values.data")
            external_data_helper.save_external_data(tensor, str(folders["external"]))
            tensor.ClearField("raw_data")
            onnx.save_tensor(tensor, folders["external"] / f"{name}.pb")
        onnx.save_tensor(numpy_helper.from_array(np.array(["a"], object)), folders["others"] / "strings.pb")
        onnx.save_tensor(numpy_helper.from_array(np.array(1.5, "f4")), folders["others"] / "scalar.pb")
        onnx.save_model(helper.make_model(helper.make_graph([], "empty", [], [])), folders["others"] / "model.pb")
        shutil.make_archive(Path(__file__).with_name("dumps"), "xztar", scratch, owner="root", group="root")
