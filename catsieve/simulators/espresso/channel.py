"""Driving pw.x over the i-PI protocol, through a Unix socket that only this user can reach.

The protocol returns the free energy and no moments, so only the forces come from it. The rest is read from
pw.x's output, by the same parser as for any other run.
"""

import select
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from ase import Atoms
from ase.calculators.socketio import IPIProtocol

from catsieve.core.jobs import Step
from catsieve.simulators.dft.backend import ChannelError, WaitUntil
from catsieve.simulators.outputs.espresso import SCF_END, parse_free_energy, read_espresso
from catsieve.simulators.outputs.parsed_output import ParsedOutput
from catsieve.simulators.outputs.text import read_output_text

SOCKET_PREFIX = "/tmp/ipi_"  # pw.x prepends this to the name that it is given
# By default, pw.x prepares for a changing cell and computes the stress. Older versions ignore this text.
FIXED_CELL_PARAMETERS = b"lstress : 0, lmovecell : 0,"
OUTPUT_TIMEOUT_SECONDS = 120.0  # for a launcher to forward the output of a finished step
MAX_ENERGY_MISMATCH_EV = 1e-4  # between the socket and the output


class FixedCellProtocol(IPIProtocol):
    """ASE's side of the protocol, with all waiting done by `wait_until`."""

    wait_until: WaitUntil

    def recvmsg(self) -> str:
        self.wait_until(lambda timeout: _is_readable(self.socket, timeout))
        return super().recvmsg()

    def sendinit(self) -> None:
        self.sendmsg("INIT")
        self.send([0, len(FIXED_CELL_PARAMETERS)], np.int32)  # the replica, and the length of the text
        self.socket.sendall(FIXED_CELL_PARAMETERS)


class SocketChannel:
    """The `StepChannel` for pw.x.

    Args:
        output_path: pw.x's standard output.
        start: The geometry in its input.
        exit_stack: Closes the sockets when it exits.

    Raises:
        ChannelError: The socket cannot be created.
    """

    clean_exit_codes: ClassVar[Sequence[int]] = (0, 130)  # some builds return the status that EXIT sets

    def __init__(self, output_path: Path, start: Atoms, exit_stack: ExitStack) -> None:
        self._output_path = output_path
        self._start = start
        self._exit_stack = exit_stack
        self._protocol: FixedCellProtocol | None = None
        self._step_count = 0
        parent, prefix = SOCKET_PREFIX.rsplit("/", 1)
        try:
            self._socket_directory = tempfile.TemporaryDirectory(prefix=prefix, dir=parent)
            path = f"{exit_stack.enter_context(self._socket_directory)}/socket"
            self._server = exit_stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        except OSError as error:
            raise ChannelError(f"cannot create a socket in {parent}: {error}") from error
        self.arguments = f"--ipi {path.removeprefix(SOCKET_PREFIX)}:UNIX"

    def calculate(
        self, positions: np.ndarray, energy_tolerance: float, wait_until: WaitUntil
    ) -> ParsedOutput:
        """Make one force call. pw.x cannot change conv_thr during a run, so it is never rough."""
        if not self._step_count and not np.array_equal(positions, self._start.positions):
            # pw.x moves a density with the atoms only from its second step on. At its own geometry, a restart
            # file converges at once; at another, it is a worse start than none.
            self.calculate(self._start.positions, energy_tolerance, wait_until)
        protocol = self._protocol or self._accept_connection(wait_until)
        protocol.wait_until = wait_until
        try:
            reply = protocol.calculate(positions, self._start.cell.array)
        except OSError:  # pw.x has closed the socket, and its output says why once it has exited
            wait_until(_sleep_and_check(lambda: False))
            raise
        except AssertionError as error:
            raise ChannelError(f"pw.x sent an invalid message: {error}") from error
        self._step_count += 1

        timeout_time = time.monotonic() + OUTPUT_TIMEOUT_SECONDS
        if not self._has_printed_step():
            wait_until(_sleep_and_check(lambda: self._has_printed_step() or time.monotonic() > timeout_time))
        text = read_output_text(self._output_path)
        output = read_espresso(self._output_path, text)
        free_energy = parse_free_energy(text)
        if (
            text.count(SCF_END) != self._step_count
            or free_energy is None
            or output.intermediate_energy is None
        ):
            raise ChannelError(f"{self._output_path.name} does not have one SCF cycle for each step")
        if abs(free_energy - reply["energy"]) > MAX_ENERGY_MISMATCH_EV:
            raise ChannelError(f"pw.x sent {reply['energy']:.6f} eV, but printed {free_energy:.6f} eV")
        if len(positions) > 1 and not reply["forces"].any():
            raise ChannelError("pw.x sent no forces")
        step = Step(positions.copy(), output.intermediate_energy, reply["forces"])
        return replace(output, trajectory=(step,), magnetization=None)  # A molecule's total moment is fixed.

    def request_exit(self, write_restart_files: bool) -> None:
        """Make pw.x exit. Its input decides which files it writes."""
        if self._protocol:
            with suppress(OSError):  # It has already exited.
                self._protocol.end()

    def _accept_connection(self, wait_until: WaitUntil) -> FixedCellProtocol:
        wait_until(lambda timeout: _is_readable(self._server, timeout))
        connection = self._exit_stack.enter_context(self._server.accept()[0])
        self._socket_directory.cleanup()  # now, so that a killed runner leaves nothing in /tmp
        self._protocol = FixedCellProtocol(connection)
        return self._protocol

    def _has_printed_step(self) -> bool:
        return read_output_text(self._output_path).count(SCF_END) >= self._step_count


@contextmanager
def open_socket_channel(output_path: Path, start: Atoms) -> Iterator[SocketChannel]:
    """Yield a `SocketChannel`, whose arguments these are, and close it when the context exits."""
    with ExitStack() as exit_stack:
        yield SocketChannel(output_path, start, exit_stack)


def _is_readable(connection: socket.socket, timeout: float) -> bool:
    return bool(select.select([connection], [], [], timeout)[0])


def _sleep_and_check(condition: Callable[[], bool]) -> Callable[[float], bool]:
    def is_ready(timeout: float) -> bool:
        time.sleep(timeout)
        return condition()

    return is_ready
