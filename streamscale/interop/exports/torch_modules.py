"""The modules that `to_torch` returns. They check shapes and types around a list of operations."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from streamscale.errors import DataError, OptionError, UnsupportedError
from streamscale.interop.exports.torch_terms import Instruction, assert_all, run_instructions
from streamscale.messages import format_names
from streamscale.transform.tensors import select_result_dtype


class TensorLayout(NamedTuple):
    """Where a tensor holds the columns, and which group indices go with it."""

    columns: list[str]
    width: int | None
    """The length of the feature axis, or None for one column of lists of any length."""
    axis: int
    indicator_count: int
    """The number of indicators that follow the features of a scaled tensor."""
    group_indices: range
    """The valid group indices. It is empty for a scaler without groups."""


class TensorTransform(nn.Module):
    """The differentiable `torch.nn.Module` that `Scaler.to_torch` returns.

    The statistics are buffers, so `to`, `state_dict`, `torch.compile` and `torch.export` include
    them. A cast such as `half()` sets `output_dtype`, and does not round the buffers.

    Attributes
    ----------
    inverse : torch.nn.Module
        The module of the inverse transform, with the same arguments as `forward`. If a method has
        no inverse, calling it raises `OptionError`.
    is_inverse : bool
        Whether this module is the `inverse` of another.
    compute_dtype : torch.dtype
        The type of the buffers and of the arithmetic.
    output_dtype : torch.dtype or None
        The type of the results. If it is None, they have the float type of the input.
    """

    def __init__(
        self,
        layout: TensorLayout,
        instructions: list[Instruction],
        arrays: Mapping[str, NDArray[Any]],
        *,
        is_inverse: bool,
        compute_dtype: torch.dtype,
        output_dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._layout = layout
        self.is_inverse = is_inverse
        self.compute_dtype = compute_dtype
        self.output_dtype = output_dtype
        self._instructions = instructions
        for name, array in arrays.items():
            dtype = compute_dtype if array.dtype.kind == "f" else torch.int64
            self.register_buffer(name, torch.tensor(array, dtype=dtype))

    def forward(self, x: Tensor, groups: Any = None) -> Tensor:
        """Transform a tensor. Call the module itself, so that its hooks run.

        Parameters
        ----------
        x : torch.Tensor
            The scaler's `columns` along the last axis, or along the fit's `axis`. NaN represents
            null. For a scaler of one column, it may have any shape.
        groups : array or tensor of int, optional
            The result of `Scaler.find_group_indices`, if the scaler was fitted with `by`. Its
            shape is a prefix of the shape of `x`.

        Returns
        -------
        torch.Tensor
            The results on the device of `x`, followed by any missing-value indicators.

        Raises
        ------
        DataError
            If the shape of `x` or `groups` does not match.
        OptionError
            If `groups` is omitted for a scaler with groups, or given for one without.
        RuntimeError
            If a value is outside its method's domain, or a group index is out of range.

        Examples
        --------
        >>> import polars as pl, streamscale as ss, torch
        >>> sales = pl.DataFrame({"shop": ["a", "a", "b", "b"], "x": [0.0, 2.0, 10.0, 30.0]})
        >>> scaler = ss.fit(sales, by="shop")
        >>> groups = scaler.find_group_indices(["a", "b"])
        >>> scaler.to_torch()(torch.tensor([3.0, 25.0]), groups).tolist()
        [2.0, 0.5]
        """
        if not isinstance(x, Tensor) or x.is_complex():
            description = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise UnsupportedError(f"x must be a tensor of real numbers, not {description}")
        layout = self._layout
        axis = layout.axis if x.ndim > 1 else -1
        if self.is_inverse and layout.indicator_count:
            x = self._drop_indicators(x, axis)
        appends_indicators = bool(layout.indicator_count) and not self.is_inverse
        if layout.width == 1:  # a single column may have any shape
            axis = -1
            has_feature_axis = appends_indicators and x.ndim > 1 and x.shape[-1] == 1
            features = x if has_feature_axis else x.unsqueeze(-1)
        else:
            self._validate_shape(x, axis)
            features = x.movedim(axis, -1)

        group_ids = self._convert_groups(groups, features)
        result = run_instructions(self._instructions, features, group_ids, self._load_buffer)
        if layout.width == 1 and not appends_indicators:
            result = result.squeeze(-1)
        else:
            result = result.movedim(-1, axis)
        return result.to(select_result_dtype(self.output_dtype or x.dtype, self.is_inverse))

    def extra_repr(self) -> str:
        return format_names(self._layout.columns)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Make a cast such as `half()` set the type of the results, and spare the buffers.

        Every method that moves or casts a module calls this one, also on a parent's behalf.
        """
        dtypes = {fn(torch.empty(0, dtype=dtype)).dtype for dtype in (torch.half, torch.float)}
        if len(dtypes) == 1:
            (self.output_dtype,) = dtypes
        if recurse:
            for child in self.children():
                child._apply(fn)  # type: ignore[no-untyped-call]

        def convert_buffer(buffer: Tensor) -> Tensor:
            converted = fn(buffer)
            return converted if converted.dtype == buffer.dtype else buffer.to(converted.device)

        return super()._apply(convert_buffer, recurse=False)  # type: ignore[no-untyped-call]

    def _load_buffer(self, name: str) -> Tensor:
        buffer: Tensor = getattr(self, name)
        if buffer.is_floating_point() and buffer.dtype != self.compute_dtype:
            raise OptionError(
                f"the scaler's buffer {name} was cast from {self.compute_dtype} to {buffer.dtype}, "
                "which rounds its statistics; exclude the scaler's buffers from mixed precision"
            )
        return buffer

    def _validate_shape(self, x: Tensor, axis: int) -> None:
        width = self._layout.width
        if not -x.ndim <= axis < x.ndim or (width is not None and x.shape[axis] != width):
            raise DataError(
                f"x has the shape {tuple(x.shape)}, but axis {axis} must hold exactly the "
                f"{width or 'list'} values of {format_names(self._layout.columns)}, in that order"
            )

    def _drop_indicators(self, x: Tensor, axis: int) -> Tensor:
        """Return `x` without the indicators that `forward` appended, if it has them."""
        width = self._layout.width
        if width == 1:
            axis = -1
        if width is None or not -x.ndim <= axis < x.ndim or (width == 1 and x.ndim == 1):
            return x
        if x.shape[axis] != width + self._layout.indicator_count:
            return x
        features, indicators = x.split([width, self._layout.indicator_count], axis)  # type: ignore[no-untyped-call]
        if width == 1:  # these could also be two values of the column
            message = "x is read as one column and its indicator; flatten it to invert all values"
            assert_all((indicators == 0) | (indicators == 1), message)
        return features  # type: ignore[no-any-return]

    def _convert_groups(self, groups: Any, features: Tensor) -> Tensor | None:
        """Return the group IDs for the indices `groups`, with an axis for each leading axis."""
        valid_indices = self._layout.group_indices
        if len(valid_indices) == 0:
            if groups is not None:
                raise OptionError("the scaler has no groups, so omit groups")
            return None
        if groups is None:
            raise OptionError(
                "the scaler was fitted with by; pass groups=scaler.find_group_indices(keys)"
            )
        try:
            indices = torch.as_tensor(groups, device=features.device)
        except (TypeError, ValueError) as error:
            raise DataError(
                "groups must be integers; convert keys with scaler.find_group_indices(keys)"
            ) from error
        if indices.is_floating_point() or indices.dtype == torch.bool:
            raise DataError(f"groups must be integers, not {indices.dtype}")
        added_axis_count = features.ndim - 1 - indices.ndim
        lengths = zip(indices.shape, features.shape, strict=False)
        if added_axis_count < 0 or not all(
            length == expected_length or length == 1 for length, expected_length in lengths
        ):
            raise DataError(
                f"groups has the shape {tuple(indices.shape)}, which must be the start of "
                f"{tuple(features.shape[:-1])}, the shape of x without its feature axis"
            )
        indices = indices.long()
        is_valid = (indices >= valid_indices.start) & (indices < valid_indices.stop)
        assert_all(is_valid, f"groups must be from {valid_indices.start} to {valid_indices[-1]}")
        return indices.reshape(tuple(indices.shape) + (1,) * added_axis_count) + 1


class UnavailableInverse(nn.Module):
    """Stands in for the inverse of a scaler that has none, for the given `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason

    def forward(self, x: Tensor, groups: Any = None) -> NoReturn:
        raise OptionError(self.reason)
