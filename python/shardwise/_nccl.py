"""The communicator's calls on CUDA tensors."""

import torch

from . import _native
from ._compressed import sum_over


class Nccl:
    """All its work is on one stream of its own, beside the caller's."""

    def __init__(self, world: _native.World, device: torch.device) -> None:
        self.size, self._world, self._device = world.size, world, device
        self._gpu = _native.Gpu(world, device.index)
        self._stream = torch.cuda.ExternalStream(self._gpu.stream, device)

    def start(
        self, tensors: list[torch.Tensor], compression: str, kept: torch.Tensor | None
    ) -> None:
        if tensors[0].device != self._device:
            raise ValueError(f"this communicator sums on {self._device}, not {tensors[0].device}")
        # NCCL would hang where the ranks disagree.
        lengths = [len(it) for it in tensors]
        calls = self._world.gather(f"{compression.partition(':')[0]} of {lengths}".encode())
        if len(set(calls)) > 1:
            raise _native.CommunicationError(f"the ranks disagree: {b', '.join(calls).decode()}")

        for tensor in [*tensors, *([] if kept is None else [kept])]:
            # Its memory is then not reused before this stream has finished with it.
            tensor.record_stream(self._stream)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            values = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
            sum_over(self, values, compression, kept)
            if len(tensors) > 1:
                for tensor, part in zip(tensors, values.split(lengths), strict=True):
                    tensor.copy_(part)

    def wait(self) -> None:
        self._gpu.wait()

    def sum(self, values: torch.Tensor) -> None:
        self._gpu.sum(values.data_ptr(), values.nbytes)

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        rows = part.new_empty(self.size, len(part))
        rows[self._world.rank] = part
        self._gpu.gather(rows.data_ptr(), rows.nbytes)
        return rows

    def transpose(self, rows: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(rows)
        self._gpu.transpose(rows.data_ptr(), rows.nbytes, result.data_ptr())
        return result
