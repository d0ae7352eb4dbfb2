"""A contained program reaches its own servers, and those that the test starts only with consent."""

import select
import socket

import pytest

UPLOADS = """
    import socket
    for family, address in {addresses!r}:
        with socket.socket(family) as client:
            try:
                client.connect(address)
            except OSError:
                continue
            client.sendall(b"weights")
            client.recv(100)
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        address = {statistics!r}
        for send in lambda: client.sendto(b"loss", address), lambda: client.sendmsg([b"loss"], [], 0, address):
            try:
                send()
            except OSError:
                pass
    """


@pytest.mark.parametrize("allows_network", [False, True])
def test_uploads_arrive_only_with_consent(machine, serve, allows_network):
    names = [None, machine.outside / "agent.sock", f"\0{machine.top}"]
    servers = [serve(name) for name in names]
    addresses = [(int(server.socket.family), server.address) for server in servers]
    with socket.socket(type=socket.SOCK_DGRAM) as statistics:
        statistics.bind(("127.0.0.1", 0))
        program = UPLOADS.format(addresses=addresses, statistics=statistics.getsockname())
        machine.run(program, allows_network=allows_network)
        assert bool(select.select([statistics], [], [], 0)[0]) == allows_network
    assert [server.heard for server in servers] == [[b"weights"] * allows_network] * len(names)


def test_a_socket_in_the_project_is_closed_too(machine, serve):
    server = serve(machine.project / "agent.sock")
    program = "import socket\nprint(socket.socket(socket.AF_UNIX).connect_ex('agent.sock') != 0)"
    assert machine.run(program) == "True\n" and server.heard == []


def test_a_program_reaches_its_own_servers(machine):
    program = """
        import multiprocessing, socket
        for family, address in (socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, "own.sock"), (socket.AF_UNIX, ""):
            server = socket.socket(family)
            server.bind(address)
            server.listen()
            client = f"import socket; s = socket.socket({int(family)}); s.connect({server.getsockname()!r})"
            subprocess.run([sys.executable, "-c", f"{client}; s.send(b'a')"], check=True)
            print(server.accept()[0].recv(1).decode())
        with multiprocessing.get_context("fork").Manager() as manager:
            print(manager.list("a")[0])
        """
    assert machine.run(program).split() == ["a"] * 4
