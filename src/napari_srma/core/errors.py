"""Errors whose messages are shown to the user, in the window and in the terminal."""

from pathlib import Path


class InputError(Exception):
    """Invalid input. `str(error)` names the file, the value, the cause and the remedy.

    The message never names a command-line flag, because the window shows it too.

    Attributes:
        setting: The parameter that remedies the error, such as "mpp", or None.
        setting_value: The value to give `setting`, such as "cpu", or None if the user chooses it.
    """

    # Pickle calls the class with `args` and then restores the attributes, so each subclass passes
    # its own constructor's arguments on as `args`.
    def __init__(
        self, *args: object, setting: str | None = None, setting_value: str | None = None
    ) -> None:
        super().__init__(*args)
        self.setting, self.setting_value = setting, setting_value


class MissingResolutionError(InputError):
    """The slide `slide_name` has no usable µm per pixel, because of `cause`."""

    def __init__(self, slide_name: str, cause: str) -> None:
        super().__init__(slide_name, cause, setting="mpp")
        self.slide_name, self.cause = slide_name, cause

    def __str__(self) -> str:
        return (
            f"The resolution of {self.slide_name} is unknown: {self.cause}. "
            "Give its µm per pixel: about 0.5 for a 20× scan, 0.25 for 40×."
        )


class UnreadableFileError(InputError):
    """The file at `path` is missing, damaged or unsupported.

    `cause` continues a sentence that starts with the path; `remedy` is a sentence of its own.
    """

    def __init__(self, path: Path | str, cause: str, remedy: str = "Copy it again.") -> None:
        super().__init__(path, cause, remedy)
        self.path, self.cause, self.remedy = path, cause, remedy

    def __str__(self) -> str:
        return f"{self.path} {self.cause}. {self.remedy}"


class UnsuitableSlideError(InputError):
    """The slide `slide_name` is not what the model can analyse, because of `cause`.

    `allow_unsuitable=True` runs the model anyway, and marks the result for review.
    """

    def __init__(self, slide_name: str, cause: str) -> None:
        super().__init__(slide_name, cause, setting="allow_unsuitable")
        self.slide_name, self.cause = slide_name, cause

    def __str__(self) -> str:
        return (
            f"{self.slide_name} is unsuitable: {self.cause}. "
            "Use an H&E slide, or a model that was trained on such images."
        )


class ResultExistsError(InputError):
    """Saving would replace different content at the path `target`. `overwrite=True` allows it."""

    def __init__(self, target: Path) -> None:
        super().__init__(target, setting="overwrite")
        self.target = target

    def __str__(self) -> str:
        return f"{self.target} already exists and is different. Choose another path, or replace it."


class GpuMemoryError(InputError):
    """The GPU has too little free memory for the smallest unit of work."""

    def __init__(self) -> None:
        super().__init__(setting="device", setting_value="cpu")

    def __str__(self) -> str:
        return (
            "The GPU has too little free memory. Close other programs that use it and try again, "
            "or use the CPU."
        )


class Cancelled(Exception):
    """The user cancelled the job."""


def is_out_of_memory(error: BaseException) -> bool:
    """Detect torch's out-of-memory error by its text, since MPS raises a plain `RuntimeError`."""
    return isinstance(error, RuntimeError) and "out of memory" in str(error)
