"""Reading from servers. Each is started here, on loopback."""

import json
import logging
import os
import socket
import subprocess
from itertools import count

import laspy
import numpy as np
import pytest

import pointmill
from pointmill import PointmillError
from pointmill.addresses import Address
from pointmill.formats.remote import transport
from tests.processes import SIGKILL, started, wait_for
from tests.segmentation.batch.test_cluster import dask_in_this_process
from tests.tiles import CORNER, inside, table, write_ept, write_tile
from tests.web import serving

FIELDS = "classification", "intensity", "gps_time", "return_number", "withheld"
AREA = [*CORNER + 300, *CORNER + 380]
SECRET = "s3cr3t"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    plain = write_tile(folder / "plain.laz", [0, 0, 2000, 2000], 150_000)
    with pytest.MonkeyPatch.context() as patch:  # so that a small file has a deep tree
        patch.setattr("pointmill.formats.las.copc._MOST_IN_LEAF", 3000)
        small = write_tile(folder / "small.laz", [0, 0, 700, 700], 20_000)
        write_tile(folder / "deep.laz", [0, 0, 4000, 4000], 600_000)
        pointmill.convert(folder / "deep.laz", folder / "tree.copc.laz")
    write_ept(folder / "set", plain)
    write_tile(folder / "my tile.las", [700, 0, 900, 700], seed=1)
    pointmill.convert(small, folder / "all.vpc", grid=250)
    return folder


@pytest.fixture
def site(files, monkeypatch):
    monkeypatch.setattr(transport, "PAUSES", [0.001] * 4)
    monkeypatch.setattr("pointmill.formats.remote.file._PART", 2**17)
    with serving(files) as own:
        yield own


def assert_copy(report, *originals, area=None):
    assert report.failed == []
    rows = table(originals, *FIELDS)
    np.testing.assert_array_equal(
        table(report.outputs, *FIELDS), inside(rows, area) if area else rows
    )


def test_files_are_read_once_and_a_rerun_reads_only_their_headers(site, tmp_path):
    addresses = [f"{site.url}/plain.laz", f"{site.url}/my%20tile.las"]
    report = pointmill.convert(addresses, tmp_path)
    assert_copy(report, *(originals := [site.folder / "plain.laz", site.folder / "my tile.las"]))
    assert [path.name for path in report.outputs] == ["my tile.las", "plain.laz"]
    assert report.to_dict()["files"][0]["input"] == addresses[0]
    size = sum(path.stat().st_size for path in originals)
    assert size <= site.sent < size + 50_000
    assert not list(tmp_path.rglob("fetched"))
    site.requests.clear()
    assert {file.status for file in pointmill.convert(addresses, tmp_path).files} == {"skipped"}
    assert site.sent < 50_000


@pytest.mark.parametrize(
    ("name", "plain"), [("tree.copc.laz", "deep.laz"), ("set/ept.json", "plain.laz")]
)
def test_an_area_of_an_indexed_survey_takes_a_small_part_of_its_bytes(site, tmp_path, name, plain):
    report = pointmill.convert(f"{site.url}/{name}", tmp_path, area=AREA)
    assert_copy(report, site.folder / plain, area=AREA)
    assert site.sent < (site.folder / plain).stat().st_size / 4
    assert report.outputs[0].name == {"tree.copc.laz": "tree.laz"}.get(name, "set.laz")


@pytest.mark.parametrize("kind", ["laszip", "binary", "zstandard"])
def test_every_kind_of_ept_is_read_whole(files, tmp_path, kind):
    write_ept(tmp_path / "set", files / "small.laz", kind, depth=2)
    report = pointmill.convert(tmp_path / "set", tmp_path / "out")
    assert_copy(report, files / "small.laz")
    assert laspy.read(report.outputs[0]).header.parse_crs().to_epsg() == 32631


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ept-data/1-0-0-0.bin", None, "1-0-0-0.bin"),
        ("ept-data/1-0-0-0.bin", b"", "does not hold the points"),
        ("ept-hierarchy/1-0-0-0.json", b"{}", "do not hold the 20,000 points"),
        ("ept-hierarchy/1-0-0-0.json", b'{"1-0-0-0": -1}', "runs in a circle"),
        ("ept.json", b"[]", "is no EPT"),
    ],
)
def test_a_damaged_ept_set_fails(files, tmp_path, name, content, message):
    write_ept(tmp_path / "set", files / "small.laz", "binary", depth=2)
    (tmp_path / "set" / name).unlink() if content is None else (
        tmp_path / "set" / name
    ).write_bytes(content)
    [failure] = pointmill.convert(tmp_path / "set", tmp_path / "out").failed
    assert message in failure.error


def test_a_list_on_a_server_brings_only_the_files_of_the_area_with_its_token(site, tmp_path):
    site.fault = lambda request: None if request.query == "token=1" else 403
    report = pointmill.convert(f"{site.url}/all.vpc?token=1", tmp_path, area=AREA)
    assert_copy(report, site.folder / "small.laz", area=AREA)
    assert {own.name for own in site.requests} == {"all.vpc", "all/500250_5700250.laz"}


@pytest.mark.parametrize(
    ("link", "message"), [("file:///a.laz", "not on a server"), ("{other}/a.laz", "have not named")]
)
def test_a_list_on_a_server_names_no_local_file_and_no_other_host(tmp_path, link, message):
    with serving(tmp_path) as site:
        link = link.format(other=site.url.replace("127.0.0.1", "localhost"))
        (tmp_path / "a.vpc").write_text(
            json.dumps({"features": [{"assets": {"data": {"href": link}}}]})
        )
        with pytest.raises(PointmillError, match=message):
            pointmill.convert(f"{site.url}/a.vpc", tmp_path / "out")
    assert [own.name for own in site.requests] == ["a.vpc"]


def test_a_redirect_is_followed_only_to_a_named_host(site, tmp_path, monkeypatch):
    other = site.url.replace("127.0.0.1", "localhost")
    site.fault = lambda request: {"a.laz": "/small.laz", "b.laz": f"{other}/small.laz"}.get(
        request.name
    )
    assert_copy(pointmill.convert(f"{site.url}/a.laz", tmp_path / "a"), site.folder / "small.laz")
    assert (
        "POINTMILL_HOSTS=localhost"
        in pointmill.convert(f"{site.url}/b.laz", tmp_path).failed[0].error
    )
    assert not any("localhost" in own.headers["Host"] for own in site.requests)
    monkeypatch.setenv("POINTMILL_HOSTS", "localhost")
    assert_copy(pointmill.convert(f"{site.url}/b.laz", tmp_path / "b"), site.folder / "small.laz")


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("fault", [503, 429, "cut", "drop"])
def test_passing_faults_are_overcome(site, tmp_path, fault, has_ranges):
    numbers, site.has_ranges = count(), has_ranges
    site.fault = lambda _: fault if next(numbers) % 3 == 0 else None
    for name in "small.laz", "set/ept.json":
        area, plain = (AREA, "plain.laz") if "ept" in name else (None, name)
        report = pointmill.convert(f"{site.url}/{name}", tmp_path / name[:3], area=area)
        assert_copy(report, site.folder / plain, area=area)


def test_a_server_that_ignores_ranges_gives_an_area_too(site, tmp_path, caplog):
    site.has_ranges = False
    report = pointmill.convert(f"{site.url}/tree.copc.laz", tmp_path, area=AREA)
    assert_copy(report, site.folder / "deep.laz", area=AREA)
    assert ("all of it is fetched" in caplog.text, len(site.requests)) == (True, 2)


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [
        (403, "refuses access (403)", 1),
        (404, "no such file (404)", 1),
        (500, "answers 500, and trying", 5),
    ],
)
def test_a_lasting_fault_fails_that_file_alone(cli, site, tmp_path, fault, message, tries):
    site.fault = lambda request: fault if request.name == "plain.laz" else None
    status, _, said = cli(
        "convert", f"{site.url}/plain.laz", f"{site.url}/small.laz", "--out", tmp_path
    )
    assert (status, [path.name for path in tmp_path.glob("*.laz")]) == (2, ["small.laz"])
    assert f"{site.url}/plain.laz: the server" in said
    assert message in said
    assert sum(own.name == "plain.laz" for own in site.requests) == tries


def test_a_server_that_is_down_is_said_to_be(site, tmp_path):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{taken.getsockname()[1]}/a.laz"
        assert "does not answer" in pointmill.convert(address, tmp_path).failed[0].error


def test_a_file_that_changes_fails_and_is_then_read_afresh(site, tmp_path):
    site.folder, path = tmp_path, write_tile(tmp_path / "a.las", [0, 0, 99, 99], 20_000)
    newer = write_tile(tmp_path / "newer.las", [0, 0, 99, 99], 20_000, seed=1)

    def change(request):
        if request.start == 2**18 and newer.exists():
            newer.replace(path)

    site.fault = change
    [failure] = pointmill.convert(f"{site.url}/a.las", tmp_path / "out").failed
    assert "changed on the server" in failure.error
    assert not list(tmp_path.glob("out/*.las"))
    assert_copy(pointmill.convert(f"{site.url}/a.las", tmp_path / "out"), path)


def test_with_no_tag_and_no_date_a_rerun_does_not_trust_its_results(site, tmp_path):
    site.folder, site.has_tags, path = (
        tmp_path,
        False,
        write_tile(tmp_path / "a.las", [0, 0, 99, 99]),
    )
    pointmill.convert(f"{site.url}/a.las", tmp_path / "out")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert_copy(pointmill.convert(f"{site.url}/a.las", tmp_path / "out"), path)


@pytest.mark.parametrize(
    ("cut", "message"), [(0, "LASF"), (300, "cut short"), (50_000, "cut short")]
)
def test_a_damaged_file_on_a_server_is_called_so(site, tmp_path, cut, message):
    (tmp_path / "a.laz").write_bytes((site.folder / "small.laz").read_bytes()[:cut])
    site.folder = tmp_path
    assert message in pointmill.convert(f"{site.url}/a.laz", tmp_path / "out").failed[0].error


def test_after_a_kill_nothing_is_fetched_twice(site, tmp_path):
    site.fault = lambda request: 503 if 2**22 <= request.start < 2**22 + 2**17 else None
    command = "-m", "pointmill", "convert", f"{site.url}/deep.laz", "--out", tmp_path
    with started(*command) as process:
        wait_for(lambda: list(tmp_path.glob(".pointmill/.inputs/fetched/*.0-*[0-9]")))
        process.send_signal(SIGKILL)
    site.fault, _ = lambda _: None, site.requests.clear()
    with started(*command) as process:
        assert process.wait() == 0
    assert site.sent < (site.folder / "deep.laz").stat().st_size - 2**22 + 50_000
    np.testing.assert_array_equal(table([tmp_path / "deep.laz"]), table([site.folder / "deep.laz"]))


def test_secrets_are_sent_and_written_nowhere(cli, site, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    las = laspy.read(site.folder / "small.laz")
    las.classification[:], site.folder = 2, tmp_path
    las[las.x + las.y < CORNER.sum() + 200].write(tmp_path / "a.laz")
    site.fault = lambda own: None if SECRET in own.query and "Authorization" in own.headers else 403
    url = site.url.replace("//", f"//me:{SECRET}@")
    inputs = [f"{url}/{name}.laz?X-Amz-Signature={SECRET}&v=1" for name in ("a", "missing")]
    options = "--model", "none", "--product", "points,dtm,qa", "--json"
    status, printed, said = cli("deliver", *inputs, "--out", tmp_path / "out", *options)
    assert (status, [own["status"] for own in json.loads(printed)["files"]]) == (
        2,
        ["done", "failed"],
    )
    assert SECRET not in printed + said + caplog.text
    for path in filter(os.path.isfile, (tmp_path / "out").rglob("*")):
        assert SECRET.encode() not in path.read_bytes() + os.fsencode(path), path
    assert f"'{site.url}/a.laz'" in (tmp_path / "out/job.yaml").read_text()
    assert (
        "may have expired, or lack its query"
        in cli("deliver", "--job", tmp_path / "out/job.yaml")[2]
    )


@pytest.mark.parametrize("command", [["inspect"], ["view"], ["evaluate", "aerial"]])
def test_other_commands_take_no_address(cli, site, command):
    status, _, said = cli(*command, f"{site.url}/small.laz?key={SECRET}")
    assert (status, SECRET in said, site.requests) == (2, False, [])
    with pytest.raises(PointmillError, match="only the inputs of predict"):
        pointmill.read(f"{site.url}/small.laz")


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("HTTPS://me:pw@host:8/a%20b.laz?k=1#x", "https://host:8/a b.laz"),
        ("https://host/..%2F..%2Fa.laz", "https://host/..%2F..%2Fa.laz"),
        ("s3:/bucket/a%20b.laz", "s3://bucket/a%20b.laz"),
    ],
)
def test_the_name_of_an_address_has_no_secret_and_no_new_folder(given, name):
    assert (address := Address.of(given)).name == str(address.path) == name
    assert "pw" not in repr(address)


@pytest.fixture
def bucket(files, monkeypatch, tmp_path):
    import botocore.session
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": SECRET,
        "EC2_METADATA_DISABLED": "true",
    }
    settings["ENDPOINT_URL"] = "http://{}:{}".format(*server.get_host_and_port())
    settings |= dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], str(tmp_path / "none"))
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client = botocore.session.get_session().create_client("s3", "us-east-1")
    client.create_bucket(Bucket="lidar")
    for path in *files.glob("all/*.laz"), files / "tree.copc.laz", files / "all.vpc":
        access = "public-read" if path.name == "tree.copc.laz" else "private"
        key = path.relative_to(files).as_posix()
        client.put_object(Bucket="lidar", Key=key, Body=path.read_bytes(), ACL=access)
    yield "s3://lidar"
    server.stop()


@pytest.mark.slow
def test_s3_gives_files_folders_and_lists(bucket, files, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "botocore")
    for number, name in enumerate(["all/", "all", "all/*.laz", "**/5*.laz", "all.vpc"]):
        assert_copy(
            pointmill.convert(f"{bucket}/{name}", tmp_path / str(number)), files / "small.laz"
        )
    assert "(404)" in pointmill.convert(f"{bucket}/missing.laz", tmp_path).failed[0].error
    with pytest.raises(PointmillError, match=r"it has no \.las"):
        pointmill.convert(f"{bucket}/nothing/", tmp_path)
    assert "Signature" not in caplog.text


@pytest.mark.slow
def test_s3_is_read_anonymously_without_credentials(bucket, files, tmp_path, monkeypatch):
    with serving(tmp_path) as metadata:  # it stands in for the cloud's, which must not be asked
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url)
        for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "EC2_METADATA_DISABLED":
            monkeypatch.delenv(f"AWS_{name}")
        report = pointmill.convert(f"{bucket}/tree.copc.laz", tmp_path / "out", area=AREA)
        assert_copy(report, files / "deep.laz", area=AREA)
        [failure] = pointmill.convert(f"{bucket}/all/500000_5700000.laz", tmp_path / "no").failed
    assert "(403). S3 says" in failure.error
    assert "set AWS_PROFILE" in failure.error
    assert metadata.requests == []


@pytest.mark.slow
def test_an_area_of_a_copc_that_pdal_wrote(pdal, files, tmp_path):
    command = [
        pdal,
        "translate",
        files / "deep.laz",
        tmp_path / "a.copc.laz",
        "--writers.copc.forward=all",
    ]
    subprocess.run(command, check=True, capture_output=True)
    with serving(tmp_path) as site:
        report = pointmill.convert(f"{site.url}/a.copc.laz", tmp_path / "out", area=AREA)
    assert_copy(report, files / "deep.laz", area=AREA)
    assert site.sent < (tmp_path / "a.copc.laz").stat().st_size / 3


@pytest.mark.slow
def test_a_dask_cluster_makes_a_delivery_from_addresses(site, tmp_path):
    with dask_in_this_process(2) as client:
        options = {"grid": 500, "scheduler": client.scheduler.address, "product": "points,density"}
        report = pointmill.deliver(f"{site.url}/all.vpc", tmp_path, model="none", **options)
    assert report.failed == []
    np.testing.assert_array_equal(
        table(tmp_path.glob("points/*.laz")), table([site.folder / "small.laz"])
    )


@pytest.mark.slow
def test_workers_read_the_addresses_themselves(site, tmp_path, monkeypatch):
    monkeypatch.setattr("pointmill.formats.remote.file.kept", None)  # in this process
    inputs = [f"{site.url}/tree.copc.laz?key=1", f"{site.url}/my%20tile.las"]
    area = (CORNER + np.array([[650, 100], [750, 200]])).ravel().tolist()
    report = pointmill.convert(inputs, tmp_path, area=area, scheduler="local")
    assert_copy(report, site.folder / "deep.laz", site.folder / "my tile.las", area=area)
