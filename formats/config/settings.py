"""Settings: gathered from flags, the environment, files and profiles, and passed down the pipe."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from warnings import warn

from ocannlc import profiles
from ocannlc.formats.config.keys import AUTO, KEYS, NONE, Value, variable_of
from ocannlc.formats.errors import ConfigError, FormatError, suggestion
from ocannlc.formats.files import PathLike
from ocannlc.formats.frozen import frozen

CONFIG_NAME = "ocannlc.yaml"
PROFILE_VARIABLE = variable_of("profile")


class ConfigWarning(UserWarning):
    """A setting cannot take effect, and the work goes on without it."""


class Rank(IntEnum):
    """A profile ranks just below whoever picked it."""

    DEFAULT = 0
    FILE = 2
    ENVIRONMENT = 4
    COMMAND = 6


@frozen
class Setting:
    key: str
    value: Value
    rank: int
    source: str
    used_by: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    """What one command, or one call from Python, asks for."""

    keys: Mapping[str, object] = field(default_factory=dict)
    profile: PathLike | None = None
    config: PathLike | None = None
    source: str = "command line"


@frozen
class Settings:
    chosen: Mapping[str, Setting]

    def text(self, key: str) -> str:
        return str(self.chosen[key].value)

    def whole(self, key: str) -> int:
        return int(self.chosen[key].value)

    def number(self, key: str) -> float:
        return float(self.chosen[key].value)

    def switch(self, key: str) -> bool:
        return bool(self.chosen[key].value)

    def is_auto(self, key: str) -> bool:
        return self.chosen[key].value == AUTO

    def with_value(self, key: str, value: Value) -> "Settings":
        """A copy in which the key has this value, as if the command had set it."""
        return replace(self, chosen={**self.chosen, key: Setting(key, value, int(Rank.COMMAND), "ocannlc")})

    @property
    def threads(self) -> int | None:
        """The number of threads, if someone chose it. Otherwise a program takes the cores of the machine it runs on."""
        return self.whole("threads") if self.chosen["threads"].rank else None

    @property
    def cache(self) -> Path:
        return Path(os.path.expanduser(self.text("cache.dir")))

    def recorded_after(self, passes: Collection[str]) -> tuple[Setting, ...]:
        """What an IR file holds. An unused default is left to the machine that comes to use it."""
        users = ((setting, KEYS[setting.key].used_by) for setting in self.chosen.values())
        return tuple(
            replace(setting, used_by=user) if user in passes else setting
            for setting, user in users
            if user in passes or (user and setting.rank)
        )


# What other tools call these settings.
_SYNONYMS = {
    "train.lr": "learning_rate learningrate base_lr max_lr peak_lr init_lr rate",
    "train.final_frac": "min_lr lr_min final_lr end_lr eta_min min_lr_ratio",
    "train.schedule": "scheduler lr_schedule lr_scheduler lr_scheduler_type",
    "train.warmup": "warmup_steps warmup_iters num_warmup_steps warm_up",
    "train.total_steps": "steps max_steps num_steps max_iters iterations epochs num_epochs",
    "train.optimizer": "optim opt optimiser",
    "train.weight_decay": "wd l2 decay",
    "train.eps": "epsilon adam_epsilon",
    "train.beta1": "betas b1 adam_beta1",
    "train.beta2": "b2 adam_beta2",
    "train.clip_norm": "clip grad_clip gradient_clip gradient_clipping gradient_clip_val max_grad_norm clip_grad_norm",
    "train.accumulate": "grad_accum accumulation_steps gradient_accumulation_steps accumulate_grad_batches",
    "train.replicas": "world_size ranks nproc",
    "train.checkpoint_every": "save_steps save_every save_interval",
    "train.eval_every": "eval_steps eval_interval val_check_interval",
    "threads": "num_threads nthreads n_threads intra_op_num_threads jobs",
    "seed": "random_seed random_state manual_seed",
    "precision.storage": "dtype",
    "cpu.target": "march mcpu",
}


def _hint(word: str, spell: Callable[[str], str] = str) -> str:
    """People leave out a key's group, give only the group, or mix up the two ways to name a profile."""
    plain = word.lower().replace("-", "_")
    if parts := [repr(spell(key)) for key in KEYS if plain in key.split(".")]:
        return f"; did you mean {' or '.join(parts)}?"
    for key, synonyms in _SYNONYMS.items():
        if plain.rpartition(".")[2].removeprefix("train_") in synonyms.split():
            return f"; did you mean {spell(key)!r}?"
    if spell is str and plain in ("profile", "extends"):
        return "; a profile is picked by --profile, by `profile:` in a config file, or by `extends:` in a profile"
    return suggestion(spell(plain), map(spell, (*KEYS, "profile")))


def _setting(key: str, value: object, rank: int, source: str, where: str = "") -> Setting:
    if key not in KEYS:
        raise ConfigError(f"{where or source}: unknown setting {key!r}{_hint(key)}")
    try:
        return Setting(key, KEYS[key].parse(str(value).strip()), rank, source)
    except ValueError as expected:
        raise ConfigError(f"{where or source}: {key} is {value!r}; expected {expected}") from None


def verify(settings: Iterable[Setting]) -> None:
    for stored in settings:
        try:
            parsed = _setting(stored.key, stored.value, stored.rank, "its settings").value
        except ConfigError as error:
            raise FormatError(str(error)) from None
        if parsed != stored.value:
            raise FormatError(f"its settings: {stored.key} is {stored.value!r}, and should be {parsed!r}")


def _read_file(path: Path, rank: int, source: str, parents: tuple[Path, ...] = ()) -> Iterator[Setting]:
    """A config file, whose `profile` ranks below it, or a profile, whose `extends` ranks the same."""
    from ocannlc.formats.config.yaml_files import read_keys

    base_key, base_rank = ("extends", rank) if parents else ("profile", rank - 1)
    own = []
    for key, value, line in read_keys(path):
        where = f"{path}, line {line}"
        if key == base_key:
            yield from _read_profile(value, base_rank, path.parent, where, parents)
        else:
            own.append(_setting(key, value, rank, source, where))
    for setting in own:
        if setting.key == "cache.dir" or (setting.key == "cpu.machine" and setting.value != NONE):
            setting = replace(setting, value=str(path.parent / os.path.expanduser(str(setting.value))))
        yield setting


def _read_profile(name: PathLike, rank: int, folder: Path, where: str, parents: tuple[Path, ...] = ()) -> list[Setting]:
    built_in = {path.stem: path for path in Path(profiles.__file__).parent.glob("*.yaml")}
    path = built_in.get(str(name), folder / os.path.expanduser(name))
    if not os.path.exists(path) or os.path.isdir(path):
        raise ConfigError(f"{where}: there is no profile or file {str(name)!r}{suggestion(str(name), built_in)}")
    if path.resolve() in parents:
        raise ConfigError(f"{where}: the profile {name} extends itself")
    return list(_read_file(path, rank, f"profile {name}", (*parents, path.resolve())))


def _from_environment() -> Iterator[Setting]:
    keys = {variable_of(key): key for key in KEYS}
    if profile := os.environ.get(PROFILE_VARIABLE):
        yield from _read_profile(profile, Rank.ENVIRONMENT - 1, Path(), f"environment {PROFILE_VARIABLE}")
    for variable, value in sorted(os.environ.items()):
        if variable in keys:
            yield _setting(keys[variable], value, int(Rank.ENVIRONMENT), f"environment {variable}")
        elif variable.upper().startswith("OCANNLC_") and variable != PROFILE_VARIABLE:
            hint = _hint(variable.partition("_")[2], variable_of)
            raise ConfigError(f"unknown environment variable {variable}{hint}")


def config_file(request: Request) -> Path | None:
    if request.config:
        return Path(request.config)
    for folder in (Path.cwd(), *Path.cwd().parents):
        # A link that leads nowhere is an error, and not a reason to go on with other settings.
        if os.path.isfile(path := folder / CONFIG_NAME) or os.path.islink(path):
            return path
        if os.path.isfile(misnamed := path.with_suffix(".yml")):
            warn(f"{misnamed} is not read; a config file is named {CONFIG_NAME}", ConfigWarning, stacklevel=1)
    return None


def _requested(request: Request) -> Iterator[Setting]:
    """From the lowest rank to the highest."""
    if config := config_file(request):
        yield from _read_file(config, int(Rank.FILE), f"file {config.name}")
    yield from _from_environment()
    if request.profile is not None:
        yield from _read_profile(request.profile, Rank.COMMAND - 1, Path(), request.source)
    for key, value in request.keys.items():
        yield _setting(key, value, int(Rank.COMMAND), request.source)


def resolve(request: Request, inherited: Iterable[Setting] = (), *, running: bool = False) -> Settings:
    """Merge a request into what came down the pipe. At equal rank the request wins.

    A command that is `running` the program may choose its threads anew.
    """
    chosen = {name: Setting(name, key.default(), 0, "default") for name, key in KEYS.items()}
    chosen.update((setting.key, setting) for setting in _requested(request))
    for earlier in inherited:
        wanted = chosen[earlier.key]
        fixed = earlier.used_by and not (running and earlier.key == "threads")
        if fixed and wanted.value != earlier.value and wanted.rank >= max(earlier.rank, 1):
            problem = (
                f"{earlier.key} cannot become {wanted.value} ({wanted.source}), "
                f"because `{earlier.used_by}` has already used {earlier.value}"
            )
            if wanted.rank > Rank.ENVIRONMENT:
                raise ConfigError(f"{problem}; set it on `{earlier.used_by}` or before")
            warn(problem, ConfigWarning, stacklevel=1)
        if fixed or earlier.rank > wanted.rank:
            chosen[earlier.key] = earlier
    return Settings(chosen)
