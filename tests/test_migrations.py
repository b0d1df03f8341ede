"""What each release saved opens whole, and goes on as that release would have."""

import io
import pickle
import pickletools
import shutil
from pathlib import Path

import pytest

import fastslope as fs
from fastslope import migrations
from tests.autopilot_runs import Regression
from tests.saved import callbacks, freeze
from tests.saved.compare import assert_close

FIXTURES = Path(__file__).parent / "fixtures"
PUBLIC = {"fastslope"} | {f"fastslope.{name}" for name in ("torch", "logs", *freeze.FRAMEWORKS)}


@pytest.fixture(scope="module", params=sorted(FIXTURES.glob("format*")), ids=lambda path: path.name)
def frozen(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    shutil.unpack_archive(request.param, folder, filter="data")
    return folder


@pytest.fixture(params=freeze.RUNS)
def name(request):
    if request.param.startswith("torch"):
        pytest.importorskip("torch")
    return request.param


def saved_dicts(frozen, name):
    if name.startswith("torch"):
        return pytest.importorskip("torch").load(frozen / f"{name}.dicts")
    return pickle.loads((frozen / f"{name}.dicts").read_bytes())


def from_state_dicts(frozen, name, skip=()):
    objects = freeze.run_named(name).make()
    for key, state in saved_dicts(frozen, name).items():
        if key not in skip:
            objects[key].load_state_dict(state)
    return objects


def from_a_file(frozen, name):
    ours = freeze.in_files(freeze.run_named(name).make())
    objects = from_state_dicts(frozen, name, skip=ours)
    if ours:
        fs.load(frozen / f"{name}.state", **{key: objects[key] for key in ours})
    return objects


def from_a_pickle(frozen, name):
    return unpickled(frozen / f"{name}.pickle")


def from_torch_save(frozen, name):
    torch = pytest.importorskip("torch")
    return torch.load(frozen / f"{name}.pt", pickle_module=migrations, weights_only=False)


def pickled_again(frozen, name):
    return pickle.loads(public_pickle(from_a_pickle(frozen, name)))


def unpickled(path):
    return migrations.load_pickle(io.BytesIO(path.read_bytes()))


def public_pickle(objects):
    """Protocol 2 spells out each module and name where it is used."""
    data = pickle.dumps(objects, 2)
    names = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    ours = [name.split() for name in names if name.startswith("fastslope")]
    assert ours and all(module in PUBLIC and name[0] != "_" for module, name in ours), ours
    return data


@pytest.mark.parametrize(
    "reopen", [from_state_dicts, from_a_file, from_a_pickle, from_torch_save, pickled_again]
)
def test_a_frozen_run_opens_whole_and_goes_on(frozen, name, reopen):
    run, objects = freeze.run_named(name), reopen(frozen, name)
    then, later = unpickled(frozen / f"{name}.expected")
    assert_close(run.observe(objects), then)
    assert_close(freeze.continued(run, objects), later)


def layout(tree):
    """The keys of a state, without its values."""
    if isinstance(tree, dict):
        return {key: layout(item) for key, item in tree.items()}
    return (
        [layout(item) for item in tree if isinstance(item, dict)][:1]
        if type(tree) is list
        else None
    )


@pytest.mark.parametrize("frozen", [FIXTURES / f"format{migrations.FORMAT}.tar.xz"], indirect=True)
def test_a_layout_changes_only_with_the_format(frozen, name):
    objects, saved = freeze.trained(freeze.run_named(name)), saved_dicts(frozen, name)
    for key, item in freeze.in_files(objects).items():
        assert layout(item.state_dict()) == layout(saved[key])


def test_a_pickle_holds_none_of_our_attributes(name):
    for item in freeze.in_files(freeze.trained(freeze.run_named(name))).values():
        assert item.__getstate__()["attributes"].keys() <= {"label"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", freeze.FRAMEWORKS)
def test_a_frozen_checkpoint_resumes_in_its_framework(frozen, framework):
    pytest.importorskip(framework if framework != "keras" else "jax")
    callback, lr = getattr(callbacks, framework)(frozen / framework, resume=True)
    steps = [(event.kind, event.step) for event in callback.events]
    assert steps == [("drop", 15), ("drop", 30), ("drop", 45), ("stop", 60)]
    assert lr == pytest.approx(0.5e-3)

    callback.load_state_dict(unpickled(frozen / f"{framework}.dicts"))
    assert [event.step for event in callback.events] == [15]
    old = unpickled(frozen / f"{framework}.pickle")
    for copy in (old, pickle.loads(public_pickle(old))):
        assert (copy.events, copy.done) == (callback.events, False)


def test_frozen_results_open(frozen):
    pytest.importorskip("polars")
    old, new = unpickled(frozen / "results.pickle"), freeze.results()
    for fit, rolling, report in (old, pickle.loads(public_pickle(old))):
        assert_close([fit.n, fit.slope, fit.stderr], [new[0].n, new[0].slope, new[0].stderr])
        assert_close([rolling.n, rolling.p_decreasing], [new[1].n, new[1].p_decreasing])
        assert (report.verdict, report.events[0].kind) == ("flat", "drop")
        assert_close(report.log.losses, new[2].log.losses)
        assert report.as_dict()["verdict"] in str(report).lower()


def test_a_search_saved_in_format_2_starts_over_and_keeps_to_its_budget():
    """The file is the first 100 steps of this run under 0.2.0, which end in its sixth trial."""
    run = Regression(30.0, steps=2000)
    fs.load(FIXTURES / "searching2.state", optimizer=run.optimizer, pilot=run.pilot)
    assert (run.pilot.phase, len(run.pilot.events)) == ("search", 5)
    assert run.step(100).kind == "rollback"
    assert not run.weights.any()
    assert run.finish().pilot.events[-1].step == 2000
    assert run.excess() < 1.01


def test_a_pickle_from_a_later_release_is_refused():
    pickled = fs.RunningTrend().__getstate__() | {"format": migrations.FORMAT + 1}
    with pytest.raises(ValueError, match=f"format version {migrations.FORMAT + 1}"):
        object.__new__(fs.RunningTrend).__setstate__(pickled)
