"""A run that containment has ended is repeated with more room, or else the user learns which option would help."""

import pytest

from gradsafe_plugins.fix.containment import LANDLOCK, NAMESPACES, Containment, refusal_in
from gradsafe_plugins.fix.containment.project_copy import LARGE_FILE_BYTES
from gradsafe_plugins.fix.reference import Reference
from gradsafe_plugins.fix.runner import CannotGoOn, Runs

WRITES = {
    "open": "open(f'{OUT}/last.pt', 'w')",
    "makedirs": "os.makedirs(f'{OUT}/runs/today')",
    "remove": "os.remove(f'{OUT}/last.pt')",
    "torch.save": "torch.save(1, f'{OUT}/new.pt')",
    "torch.save over a file": "torch.save(1, f'{OUT}/last.pt')",
    "rmtree": "shutil.rmtree(f'{OUT}/old')",
    "in a subfolder": "open(f'{OUT}/old/a', 'w')",
    "shell": "subprocess.run(['rm', f'{OUT}/last.pt'], check=True)",
}


@pytest.fixture
def look(own_machine, shared_runner):
    """Run a statement until it gets through. Returns what the user was told."""

    def look(statement, *arguments):
        imports = "import os, shutil, socket, sqlite3, subprocess, sys, torch, urllib.request\nOUT = sys.argv[-1]"
        own_machine.write("train.py", f"{imports}\n{statement}\ntorch.ones(1, requires_grad=True).backward()")
        told = []
        with own_machine.unharmed():
            Reference(Runs(shared_runner, 4, told.append), own_machine.trial(*arguments)).look()
        return "\n".join(told)

    return look


@pytest.mark.parametrize("write", WRITES)
def test_output_to_another_folder_is_named_and_then_thrown_away(own_machine, look, write):
    for name in "last.pt", "old/a":
        own_machine.write(own_machine.outside / name)
    told = look(WRITES[write], own_machine.outside)
    assert f"A write to {own_machine.outside}/" in told and f"--scratch {own_machine.outside}" in told


def test_a_database_elsewhere_is_refused_with_advice(own_machine, look):
    with pytest.raises(CannotGoOn, match=r"A write was refused \(.*database.*--scratch DIR"):
        look("sqlite3.connect(f'{OUT}/runs.db')", own_machine.outside)


@pytest.mark.parametrize("way", [LANDLOCK])
def test_a_path_that_is_spelt_out_cannot_be_led_into_a_copy(own_machine, look):
    path = own_machine.write(own_machine.outside / "last.pt")
    with pytest.raises(CannotGoOn, match=r"last\.pt was refused.*--scratch DIR.*from an argument"):
        look(f"open({str(path)!r}, 'w')")


@pytest.mark.parametrize("way", [LANDLOCK])
def test_a_large_checkpoint_is_copied_once_the_program_overwrites_it(own_machine, look):
    path = own_machine.write("last.pt", bytes(LARGE_FILE_BYTES + 1))
    assert f"A write to {path} was refused" in look("torch.save(1, 'last.pt'); assert torch.load('last.pt') == 1")


def test_a_link_to_another_folder_can_be_written_through(own_machine, look):
    own_machine.write(own_machine.outside / "old")
    (own_machine.project / "runs").symlink_to(own_machine.outside)
    assert f"--scratch {own_machine.outside}" in look("torch.save(1, 'runs/last.pt')")


@pytest.mark.parametrize("way", [NAMESPACES])
def test_an_old_folder_is_renamed_in_a_copy(own_machine, look):
    if not own_machine.allows(LANDLOCK):
        pytest.skip("needs Landlock too")
    own_machine.write("runs/a")
    assert "in a copy under Landlock" in look("os.rename('runs', 'old'); assert os.listdir('old') == ['a']")


def test_a_connection_is_named(look, serve):
    server = serve()
    with pytest.raises(
        CannotGoOn, match=rf"A connection to 127.0.0.1:{server.address[1]} was refused.*--allow-network"
    ):
        look(f"socket.create_connection({server.address!r})")
    assert server.heard == []


def test_another_error_is_not_blamed_on_containment(look):
    with pytest.raises(CannotGoOn, match=r"FileNotFoundError.*'missing'$"):
        look("open('missing')")


def test_a_path_with_a_space_is_named_in_full_though_the_error_does_not_quote_it(own_machine):
    path = str(own_machine.write(own_machine.outside / "last.pt"))
    output = f"RuntimeError: open file failed: {path} cannot be opened"
    refusal = refusal_in(output, [path], Containment(NAMESPACES, ()))
    assert refusal.message.startswith(f"A write to {path} was refused. --scratch {own_machine.outside} allows")
