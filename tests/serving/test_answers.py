"""The server's answers, to Triton's client and to plain HTTP, against those in the process."""

import io
import json
from functools import partial

import numpy as np
import pytest
import tritonclient.http as triton
from onnx import TensorProto, helper, save
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import pointmill
from pointmill.cache import cache_root
from pointmill.datasets.simulated import simulate
from pointmill.detection.datasets.nuscenes import NuScenes
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.extras import install_command
from pointmill.formats import write
from pointmill.progress import log
from pointmill.runtime import Model
from pointmill.runtime.probes import random_inputs
from pointmill.serving.models import TensorModel
from tests.test_manual import ROOT, blocks
from tests.workspace import STORED

ADD = {"a": np.float32([[1, 2, np.nan], [4, 5, 6]]), "b": np.float32([1, 0.1, 1])}
FIELDS = ("intensity", "return_number", "number_of_returns")
both_modes = pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])


def write_echo(path):
    kinds = {"text": TensorProto.STRING, "flag": TensorProto.BOOL, "id": TensorProto.INT64}
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in kinds]
    ports = [
        [helper.make_tensor_value_info(n + end, k, ["n"]) for n, k in kinds.items()]
        for end in ("", "_out")
    ]
    graph = helper.make_graph(nodes, "echo", *ports)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


@pytest.fixture(scope="module")
def http(serving, adder, tmp_path_factory):
    echo = write_echo(tmp_path_factory.mktemp("echo") / "echo.onnx")
    with serving([f"add={adder}", echo, STORED / "segmentation", STORED / "detection"]) as client:
        yield client


def infer(http, name, arrays, binary, outputs=(), **options):
    inputs = [
        triton.InferInput(n, list(a.shape), np_to_triton_dtype(a.dtype)) for n, a in arrays.items()
    ]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array, binary_data=binary)
    wanted = [triton.InferRequestedOutput(own, binary_data=binary) for own in outputs]
    with triton.InferenceServerClient(http.address) as client:
        reply = client.infer(name, inputs, outputs=wanted or None, **options)
    return {own["name"]: reply.as_numpy(own["name"]) for own in reply.get_response()["outputs"]}


def test_health_and_metadata(http):
    with triton.InferenceServerClient(http.address) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("add", "1")
        assert not client.is_model_ready("other")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        described = client.get_model_metadata("add")
        assert described["inputs"][0] == {"name": "a", "datatype": "FP32", "shape": [-1, 3]}
        outputs = client.get_model_metadata("segmentation")["outputs"]
        assert outputs[0] == {"name": "labels", "datatype": "UINT8", "shape": [-1]}


@both_modes
def test_any_model_takes_and_gives_its_own_tensors(http, adder, binary):
    expected = Model(adder, "onnxruntime").run(ADD)
    for _ in range(3):  # the later ones are quick, and stay on the event loop
        np.testing.assert_equal(infer(http, "add", ADD, binary, list(expected)), expected)
    assert list(infer(http, "add", ADD, binary, ["product"], request_id="7")) == ["product"]
    given = {
        "text": np.array(["żółw", ""], object),
        "flag": np.array([True, False]),
        "id": np.array([2**60 + 1, -1]),
    }
    echoed = infer(http, "echo", given, binary, [f"{name}_out" for name in given])
    assert [text.decode() if binary else text for text in echoed.pop("text_out")] == ["żółw", ""]
    np.testing.assert_equal(list(echoed.values()), [given["flag"], given["id"]])


@both_modes
def test_a_segmenter_answers_as_its_predictor(http, binary):
    cloud = simulate(30, 2)
    arrays = {"xyz": cloud.xyz, **{name: cloud.fields[name] for name in FIELDS}}
    bare = pointmill.PointCloud(cloud.xyz, {name: cloud.fields[name] for name in FIELDS})
    expected = next(pointmill.Predictor(STORED / "segmentation", engine="onnxruntime")(bare))
    np.testing.assert_equal(
        infer(http, "segmentation", arrays, binary), {"labels": expected.labels}
    )
    np.testing.assert_equal(
        infer(http, "segmentation", arrays, binary, ["scores"])["scores"], expected.scores
    )
    assert infer(http, "segmentation", {"xyz": np.empty((0, 3))}, False, ["labels"])[
        "labels"
    ].shape == (0,)
    with pytest.raises(InferenceServerException, match="no input 'intensty'"):
        infer(http, "segmentation", {"xyz": cloud.xyz, "intensty": cloud.xyz[:, 0]}, binary)


@both_modes
def test_a_detector_answers_as_its_predictor(http, binary):
    cloud = simulate_drive(0)[0][::4]
    arrays = {"xyz": np.float32(cloud.xyz), "intensity": cloud.fields["intensity"]}
    predictor = pointmill.Predictor(
        STORED / "detection", engine="onnxruntime", score_threshold=0.05
    )
    boxes = next(predictor(np.column_stack(list(arrays.values())))).boxes
    names, options = ["boxes", "classes", "scores"], {"parameters": {"score_threshold": 0.05}}
    found = infer(http, "detection", arrays, binary, names, **options)
    assert boxes
    np.testing.assert_allclose(
        found["boxes"], [[*b.center, *b.size, b.yaw] for b in boxes], atol=1e-5
    )
    np.testing.assert_allclose(found["scores"], [box.score for box in boxes], atol=1e-6)
    assert found["classes"].astype(str).tolist() == [box.class_name for box in boxes]


@pytest.mark.parametrize(
    ("suffix", "query"), [(".laz", "&height=true"), (".csv", ""), (".laz", "&format=copc")]
)
def test_a_file_comes_back_as_predict_would_write_it(http, suffix, query, tmp_path, cli):
    write(path := tmp_path / f"cloud{suffix}", simulate(30, 2))
    options = query.replace("&", "--").replace("=true", "").split("=") if query else []
    cli(
        "predict",
        STORED / "segmentation",
        path,
        "--out",
        tmp_path / "out",
        "--engine",
        "onnxruntime",
        *options,
    )
    status, body, headers = http(
        f"/v2/models/segmentation/file?suffix={suffix}{query}", path.read_bytes()
    )
    assert (status, body) == (200, (tmp_path / "out" / headers.get_filename()).read_bytes())
    assert all(own.startswith("cloud.") for own in json.loads(headers["pointmill-warnings"]))


def test_a_scan_file_comes_back_as_boxes(http):
    predictor = pointmill.Predictor(
        STORED / "detection", engine="onnxruntime", score_threshold=0.05
    )
    path = "/v2/models/detection/file?suffix=.laz&score_threshold=0.05"
    boxes = json.loads(http(path, (STORED / "scan.laz").read_bytes())[1])["boxes"]
    assert boxes == next(predictor(STORED / "scan.laz")).to_dict()["boxes"] != []


def tensor(**changes):
    b = {"name": "b", "shape": [3], "datatype": "FP32", "data": [1, 2, 3]}
    return json.dumps({"inputs": [{**b, "name": "a", "shape": [1, 3]} | changes, b]})


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("add/infer", "{", 400, "not JSON"),
        ("add/infer", "[" * 10_000, 400, "not JSON"),
        ("add/infer", "{}", 400, "inputs: Field required"),
        ("add/infer", tensor(shape=[2, 3]), 400, "3 values, which do not make the shape [2, 3]"),
        ("add/infer", tensor(shape=[3]), 400, "must have shape (?, 3)"),
        ("add/infer", tensor(shape=[10**9, 0], data=[]), 400, "too wide"),
        ("add/infer", tensor(data=[1, None, 3]), 400, "NoneType, which is no FP32"),
        ("add/infer", tensor(data=[[1], [2, 3]]), 400, "rows differ"),
        ("add/infer", tensor(datatype="UINT8", data=[1, 2, 300]), 400, "out of bounds"),
        ("add/infer", tensor(datatype="FP64"), 400, "must be float32"),
        ("add/infer", tensor(name="b"), 400, "twice"),
        (
            "add/infer",
            tensor(data=None, parameters={"binary_data_size": 12}),
            400,
            "0 bytes are left",
        ),
        (
            "add/infer",
            tensor(parameters={"shared_memory_region": "x"}),
            400,
            "shared_memory_region",
        ),
        ("nope/infer", tensor(), 404, "has add, echo"),
        ("add/versions/2/infer", tensor(), 404, "no such model"),
        ("add/infer", None, 405, "Not Allowed"),
        ("segmentation/infer", tensor(), 400, "'xyz' is missing"),
        ("add/file?suffix=.laz", "x", 400, "takes tensors"),
        ("segmentation/file", "x", 400, "`suffix`"),
        ("segmentation/file?suffix=/../a.laz", "x", 400, "`suffix`"),
        ("segmentation/file?suffix=.laz&crs=%2Binit%3D/a/file", "x", 400, "crs="),
        ("segmentation/file?suffix=.laz&out=/a", "x", 400, "Unknown key 'out'"),
        ("segmentation/file?suffix=.laz", "no cloud" * 99, 400, "cloud.laz: "),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_its_cause(http, path, body, status, cause):
    answered, reply, _ = http(f"/v2/models/{path}", body)
    assert (answered, cause in json.loads(reply)["error"]) == (status, True), reply
    assert b"pointmill-" not in reply


def test_sagemaker_reaches_the_first_model(http, serving):
    assert http("/ping")[:2] == (200, b"")
    status, body, _ = http("/invocations", tensor(), content_type="application/json")
    assert (status, json.loads(body)["outputs"][0]["data"]) == (200, [2, 4, 6])
    header = tensor(data=None, parameters={"binary_data_size": 12}).encode()
    kind = f"application/vnd.sagemaker-triton.binary+json;json-header-size={len(header)}"
    assert (
        http("/invocations", header + np.float32([1, 2, 3]).tobytes(), content_type=kind)[1] == body
    )

    predictor = pointmill.Predictor(STORED / "segmentation", engine="onnxruntime")
    np.save(saved := io.BytesIO(), xyz := simulate(20, 1).xyz)
    text, expected = (
        "\r\n".join(",".join(map(str, row)) for row in xyz),
        next(predictor(xyz)).labels,
    )
    with serving([STORED / "segmentation"]) as other:
        npy = other(
            "/invocations",
            saved.getvalue(),
            content_type="application/x-npy",
            accept="application/x-npy",
        )
        np.testing.assert_array_equal(np.load(io.BytesIO(npy[1])), expected)
        table = other("/invocations", text, content_type="text/csv", accept="text/csv")[1]
        np.testing.assert_array_equal(np.loadtxt(io.BytesIO(table)), expected)
        tile = (STORED / "tile.laz").read_bytes()
        assert (
            other("/invocations", tile, x_amzn_sagemaker_custom_attributes="suffix=.laz")[1][:4]
            == b"LASF"
        )


def test_other_formats_are_served_side_by_side(serving, zoo):
    paths = {
        "tflite": zoo / "tflite/hello_world_float.tflite",
        "trees": zoo / "xgboost/xgdermatology.model",
    }
    with serving(paths, engine="auto") as http:
        for name, path in paths.items():
            expected = (model := Model(path)).run(given := random_inputs(model.inputs))
            for output, values in infer(http, name, given, True).items():
                np.testing.assert_allclose(values, expected[output], atol=1e-5)


def test_metrics_count_requests_by_model_and_status(http):
    def counts():
        lines = (line.rpartition(" ") for line in http("/metrics")[1].decode().splitlines())
        by_name = {name: value for name, _, value in lines}
        keys = (f'pointmill_requests_total{{model="add",status="{s}"}}' for s in (200, 400))
        return np.array([float(by_name.get(key, 0)) for key in keys])

    before = counts()
    for body in (tensor(), tensor(), "{"):
        http("/v2/models/add/infer", body)
    assert (counts() - before).tolist() == [2, 1]


def test_the_client_of_the_manual_gets_labels(serving):
    [(_, example)], names = blocks(ROOT / "docs/serving.md", "py"), {"xyz": simulate(20, 1).xyz}
    with serving({"aerial": STORED / "segmentation"}) as http:
        exec(example.replace("127.0.0.1:8080", http.address), names)
    assert names["labels"].shape == (len(names["xyz"]),)


def scan_request(xyz, parameters=None, **more):
    given = {"name": "xyz", "shape": xyz.shape, "datatype": "FP64", "data": xyz.tolist(), **more}
    return json.dumps({"inputs": [given], "parameters": parameters})


@pytest.mark.parametrize("model", ["add", "segmentation", "detection"])
def test_unknown_parameters_are_ignored_with_a_warning(http, model):
    xyz = simulate_drive(0)[0].xyz[::16]
    asked = json.loads(tensor() if model == "add" else scan_request(xyz))
    expected = json.loads(http(f"/v2/models/{model}/infer", json.dumps(asked))[1])
    asked["parameters"] = {"trace_id": 7, "height": True, "priority": 1}
    asked["inputs"][0]["parameters"] = {"sensor": "front"}
    reply = json.loads(http(f"/v2/models/{model}/infer", json.dumps(asked))[1])
    assert reply["outputs"] == expected["outputs"]
    assert "ignored: 'trace_id', 'height', 'sensor'. " in reply["parameters"]["warnings"]


def test_sagemaker_attributes_count_with_every_kind_of_body(serving):
    feet = simulate(20, 1).xyz / 0.3048
    predictor = pointmill.Predictor(STORED / "segmentation", engine="onnxruntime", units="ft")
    expected, text = next(predictor(feet)).labels.tolist(), scan_request(feet)
    np.save(saved := io.BytesIO(), feet)
    binary = f"application/vnd.sagemaker-triton.binary+json;json-header-size={len(text)}"
    with serving([STORED / "segmentation"]) as http:

        def invoke(body, attributes, kind="application/json", **headers):
            headers |= {"content_type": kind, "x_amzn_sagemaker_custom_attributes": attributes}
            status, body, headers = http("/invocations", body, **headers)
            assert status == 200, body
            return body, headers

        def labels(*arguments):
            return json.loads(invoke(*arguments)[0])["outputs"][0]["data"]

        assert labels(text, "units=m") != expected
        assert labels(text, "trace_id=1;units=ft") == labels(text, "a=b, units=ft") == expected
        assert labels(text, "trace_id=1;units=ft", binary) == expected
        assert labels(scan_request(feet, {"units": "ft"}), "units=m") == expected
        assert "'c000b4f9'" in json.loads(invoke(text, "c000b4f9")[0])["parameters"]["warnings"]

        npy, given = "application/x-npy", "trace_id=1;columns=x,y,z;units=ft"
        array, array_headers = invoke(saved.getvalue(), given, npy, accept=npy)
        assert np.load(io.BytesIO(array)).tolist() == expected
        _, file_headers = invoke(saved.getvalue(), f"suffix=.npy;{given}")
    for headers in (array_headers, file_headers):
        for name in ("pointmill-warnings", "x-amzn-sagemaker-custom-attributes"):
            assert "ignored: 'trace_id'. " in json.loads(headers[name])[0]


def test_a_warning_from_another_scratch_folder_names_no_path(http):
    xyz = simulate(20, 1).xyz
    np.save(saved := io.BytesIO(), np.vstack([xyz, [np.nan] * 3]))
    route = "/v2/models/segmentation/file?suffix=.npy&format=copc"
    status, _, headers = http(route, saved.getvalue())
    assert (status, "without coordinates" in headers["pointmill-warnings"]) == (200, True)
    assert "/" not in headers["pointmill-warnings"]


def test_no_warning_or_error_names_a_path_of_the_server(http, adder, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", scratch := str(tmp_path / "my scratch"))
    message = (
        f"{scratch}/x/a.las, '{adder}', {cache_root()}/engines/b.json and {scratch} lack "
        f"/conv1/Relu. Run: {install_command('formats')}"
    )

    def infer(self, inputs, wanted, parameters, check):
        if inputs["a"].any():
            raise pointmill.PointmillError(message)
        log.warning(message)
        return {}

    monkeypatch.setattr(TensorModel, "infer", infer)
    failed, warned = (
        json.loads(http("/v2/models/add/infer", tensor(data=[n] * 3))[1]) for n in (1, 0)
    )
    assert failed["error"] == warned["parameters"]["warnings"]
    assert failed["error"] == (
        "a.las, 'model.onnx', b.json and a folder lack /conv1/Relu. "
        'Run: pip install "pointmill[formats]"'
    )


def test_a_detector_with_cameras_answers_as_its_predictor(serving, fusion, traffic):
    frame = NuScenes({"dataset": {"path": str(traffic)}}, "val")[0]
    cloud, views = frame.cloud(), [view.resized((200, 112)) for view in frame.views]
    predictor = pointmill.Predictor(fusion, engine="onnxruntime", score_threshold=0)
    boxes = next(predictor(cloud, cameras=[(own.image, own.projection) for own in views])).boxes
    arrays = {"xyz": cloud.xyz} | {name: np.float32(own) for name, own in cloud.fields.items()}
    images = {"images": np.array([own.image for own in views])}
    images["projections"] = np.array([own.projection for own in views])
    with serving([f"fusion={fusion}"]) as http:
        ask = partial(infer, http, "fusion", binary=True, parameters={"score_threshold": 0})
        found, blind = (ask(own, outputs=["velocities"]) for own in (arrays | images, arrays))
        with pytest.raises(InferenceServerException, match="as many projections"):
            ask(arrays | {"images": images["images"]})
    np.testing.assert_allclose(found["velocities"], [box.velocity for box in boxes], atol=1e-4)
    assert not np.array_equal(found["velocities"], blind["velocities"])
