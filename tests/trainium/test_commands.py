"""`doctor`, `verify` and `compile`, on bare machines and against the SDK's double."""

import json
import os
import re
from pathlib import Path

import pytest

import nki_kernels as nk
from nki_kernels.cli.catalogue import select
from nki_kernels.runtime import machine
from nki_kernels.runtime.profiling import launches_of
from tests.cli.running import refusal, run

pytestmark = pytest.mark.simulator_only


def doctor():
    finished = run("doctor --json")
    assert finished.status == (0 if finished.json["ok"] else 1)
    return finished.status, {each["subject"]: each for each in finished.json["findings"]}


def install(site, package, version, code=None):
    metadata = site / f"{package.replace('-', '_')}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
    )
    if code is not None:
        (site / package).mkdir()
        (site / package / "__init__.py").write_text(code)


def test_doctor_on_a_bare_machine_offers_the_simulator_and_the_install_line(bare_machine):
    finished = run("doctor")
    assert finished.status == 0
    assert re.search(r"mode +simulator; times are modelled", finished.out)
    assert "--extra-index-url https://pip.repos.neuron.amazonaws.com" in finished.out


@pytest.mark.parametrize("code", ["raise ImportError('wrong package')", ""])
def test_doctor_knows_the_placeholders(bare_machine, code):
    install(bare_machine, "nki", "0.0.1", code)
    install(bare_machine, "neuronx-cc", "1.0.post1")
    install(bare_machine, "torch-neuronx", "1.0")
    _, findings = doctor()
    for package in ("nki", "neuronx-cc", "torch-neuronx"):
        assert "placeholder" in findings[package]["found"]
        assert package in findings[package]["remedy"]
    assert "placeholder" in refusal("compile")
    assert "placeholder" in refusal("matmul --shape 2x2x2 --mode sdk-simulator")


def test_doctor_tells_a_broken_sdk_from_a_placeholder(bare_machine):
    install(bare_machine, "nki", "0.6.0", "raise ImportError('GLIBC_2.34 not found')")
    (bare_machine / "nki" / "isa").mkdir()
    assert "GLIBC_2.34 not found" in doctor()[1]["nki"]["found"]


def test_doctor_knows_an_sdk_from_before_the_nki_package(bare_machine):
    install(bare_machine, "neuronx-cc", "2.19.8089.0")
    assert "too old" in doctor()[1]["nki"]["found"]


def test_doctor_fails_on_a_chip_with_an_old_sdk(double):
    double(version="0.4.0+123")
    status, findings = doctor()
    assert status == 1
    assert "0.4.0+123 is too old" in findings["nki"]["found"]
    assert findings["mode"]["blocks"]


def test_doctor_describes_a_working_host_and_who_holds_its_cores(double):
    host = double(chips=2, version="0.10.0")
    with host.claim(5):
        status, findings = doctor()
    assert status == 0
    assert {subject: each["found"] for subject, each in findings.items()}.items() >= {
        "nki": "0.10.0",
        "runtime": "nki.runtime.SpikeModel",
        "profiler": "neuron-explorer",
        "chips": "2 x trn2, 16 physical cores",
        "cores": "8 logical cores for this process",
        "LNC": "2",
        "mode": "baremetal; times are measured",
        "in use by": "process 4242 ('python train.py')",
    }.items()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3"),
        ("NEURON_LOGICAL_NC_CONFIG", "4"),
        ("NEURON_RT_VISIBLE_CORES", "all"),
        ("NEURON_RT_NUM_CORES", "0"),
        ("NEURON_CC_FLAGS", "'open"),
    ],
)
def test_doctor_names_a_variable_that_is_set_wrong(double, variable, value):
    double(programs=[])
    os.environ[variable] = value
    status, findings = doctor()
    assert status == 1
    assert any(each["blocks"] and variable in str(each) for each in findings.values())


@pytest.mark.parametrize(("instance", "chip"), [("Trn2", "trn2"), ("Inf2", "trn1"), ("Inf1", None)])
def test_a_chip_is_also_known_by_its_instance_type(double, instance, chip):
    folder = double().folder / "sys/neuron0"
    (folder / "neuron_core0/info/architecture/arch_type").unlink()
    (folder / "info/architecture").mkdir(parents=True)
    (folder / "info/architecture/instance_type").write_text(f"{instance}\n")
    assert getattr(machine.detected_chip(), "name", None) == chip


def test_the_quick_cases_launch_every_kernel_of_the_package():
    kernels = Path(nk.__file__).with_name("kernels").rglob("*.py")
    written = {
        name for path in kernels for name in re.findall(r"@nki.jit\ndef (\w+)", path.read_text())
    }
    records = [launches_of(case.function, **case.arguments) for case in select(True, None)]
    assert {call.source.name for record in records for call in record.calls} == written


@pytest.mark.parametrize("target", [pytest.param("trn1", marks=pytest.mark.slow), "trn2"])
def test_verify_passes_in_the_simulator_and_measures_nothing(tmp_path, target):
    finished = run(f"verify --quick --json --target {target} --report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (finished.status, finished.json) == (0, report)
    assert (report["ok"], report["passed"]) == (True, len(select(True, None)))
    assert all(case["measured_us"] is None and case["modelled_us"] > 0 for case in report["cases"])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_all_of_verify_passes_in_the_simulator(tmp_path, target):
    finished = run(f"verify --target {target} --report", tmp_path / "report.json")
    assert finished.status == 0, finished.out


def test_verify_on_a_chip_goes_on_after_a_failure_and_skips_what_needs_more_cores(
    double, cache_folder, tmp_path
):
    double(compile_error=["matmul", "[NCC_X] no"])
    os.environ["NEURON_RT_VISIBLE_CORES"] = "1"
    line = "verify --quick --only matmul/ragged --only matmul/mesh --only softmax/ --report"
    finished = run(line, tmp_path / "report.json")
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    failed, skipped, passed = (x for x in cases if x["name"].startswith(("matmul/", "softmax/")))
    assert finished.status == 1
    assert [each["status"] for each in (failed, skipped, passed)] == ["failed", "skipped", "passed"]
    assert "[NCC_X] no" in failed["reason"]
    assert "needs 2 devices" in skipped["reason"]
    assert passed["measured_us"] == 250 != passed["modelled_us"]
    assert re.search(r"250.0 us measured, +[\d.]+ us modelled", finished.out)


def test_verify_notices_one_wrong_element(double, tmp_path):
    double(wrong_results=True)
    finished = run("verify --quick --only softmax/ --json --report", tmp_path / "report.json")
    assert (finished.status, finished.json["cases"][0]["check"]["wrong"]) == (1, 1)


def test_verify_refuses_at_once_what_it_cannot_do(bare_machine, tmp_path):
    assert "Trainium chip" in refusal("verify --mode baremetal --report", tmp_path / "report.json")
    assert "doesn't exist" in refusal("verify --report", tmp_path / "none" / "report.json")
    assert "matches no case" in refusal("verify --only convolution")
    assert not (tmp_path / "report.json").exists()


def test_compile_builds_for_any_target_without_a_chip_and_shows_the_compilers_message(
    double, cache_folder
):
    host = double(chips=0, compile_error=["softmax", "[NCC_X] [red]line one\nline two"])
    finished = run(
        "compile --quick --only softmax/ --only decode_attention/paged --target trn3 --flags=-O1"
    )
    assert finished.status == 1
    assert re.search(r"\[NCC_X\] \[red\]line one\n +line two", finished.out)
    assert "1 compiled and 1 failed for trn3 at LNC 2" in finished.out
    assert {(event["target"], event["flags"]) for event in host.events("compile")} == {
        ("trn3", "-O1")
    }


@pytest.mark.slow
def test_what_compile_has_built_verify_does_not_build_again(double, cache_folder, tmp_path):
    host = double()
    assert run("compile --quick").status == 0
    built = len(host.events("compile"))
    assert run("verify --quick --report", tmp_path / "report.json").status == 0
    assert len(host.events("compile")) == built


def test_matmul_on_a_chip_reports_the_measured_time_and_writes_no_wrong_result(double, tmp_path):
    double(wrong_results=True)
    finished = run("matmul --shape 8x8x8 --json -o", tmp_path / "out.npy")
    assert (finished.status, finished.json["ok"], finished.json["output"]) == (1, False, None)
    assert finished.json["report"]["source"] == "measured"
    assert not (tmp_path / "out.npy").exists()
