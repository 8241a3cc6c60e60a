"""From a composed config to an environment, a featurizer and an algorithm."""

import inspect
import re
from typing import Any, cast

import torch
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from torchlmdp.algorithms.auto import choose
from torchlmdp.algorithms.base import Algorithm
from torchlmdp.cli import CONF
from torchlmdp.cli.arguments import escaped
from torchlmdp.cli.refusals import unknown_choice, unknown_setting
from torchlmdp.envs.base import Environment, spec_of
from torchlmdp.errors import InputError, checked_seed, require, whole
from torchlmdp.features.base import FeatureMap, require_features
from torchlmdp.features.joined import concat
from torchlmdp.runs.storage import BUDGETS, GROUPS

_CHOSEN = ("featurizer", "algo")
_KEYS = (*GROUPS, "episodes", "steps", "seed", "device", "threads", "eval_episodes", "resume")


def checked_config(composed: DictConfig) -> dict[str, Any]:
    """The config as plain values, with its top level checked. Constructors check the rest."""
    config = resolved(composed)
    for key in config:
        require(key in (*_KEYS, "auto"), unknown_setting(str(key), _KEYS))
    for key in _KEYS:
        require(
            key in config,
            f"{key} is missing. Keep it, and add files with --config-dir, not --config-path.",
        )
    choosing = config.get("auto") is True  # Once it has chosen, this key holds the reason.
    for group in _CHOSEN if choosing else ():
        require(
            isinstance(config[group], dict) and "_target_" not in config[group],
            f"+exp=auto chooses the {group} itself. To choose it yourself, use env=gym instead.",
        )
    for group in ["env"] if choosing else GROUPS:
        require(
            isinstance(config[group], dict) and "_target_" in config[group],
            f"{group} is {config[group]!r}, which is not a config. In a YAML file, choose one in "
            f"the defaults list, as in '- override /{group}: NAME'.",
        )
    config["seed"] = checked_seed("seed", config["seed"])
    for key in ("eval_episodes", "threads"):
        config[key] = None if config[key] is None else whole(key, config[key])
    return config | checked_budget(config)


def checked_budget(config: dict[str, Any]) -> dict[str, int | None]:
    """`episodes` and `steps`, of which one may be None."""
    if config["steps"] is None:
        whole("episodes", config["episodes"])
    return {key: None if config[key] is None else whole(key, config[key]) for key in BUDGETS}


def as_text(value: Any) -> Any:
    """Plain values, with each `${` escaped so that OmegaConf gives them back as they are."""
    if isinstance(value, dict):
        return {key: as_text(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [as_text(entry) for entry in value]
    return escaped(value) if isinstance(value, str) else value


def resolved(composed: DictConfig) -> dict[str, Any]:
    try:
        plain = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} is required. Add {error.full_key}=VALUE.") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return cast(dict[str, Any], plain)


def built_in(group: str, name: str) -> Any:
    """One of the package's own configs, unresolved."""
    known = [file.stem for file in (CONF / group).glob("*.yaml")]
    require(name in known, unknown_choice(group, name, known))
    return OmegaConf.load(CONF / group / f"{name}.yaml")


def with_choice(config: dict[str, Any], env: Environment) -> dict[str, Any]:
    """The config of `+exp=auto`, with the featurizer and the algorithm that suit `env`."""
    choice = choose(env.spec, config["episodes"], config["steps"])
    files = {"featurizer": built_in("featurizer", choice.featurizer)}
    files["algo"] = built_in("algo", choice.algo).algo
    named = resolved(OmegaConf.create({"seed": config["seed"], **files}))
    reason = f"Chose featurizer={choice.featurizer} and algo={choice.algo}. {choice.reason}"
    return config | {group: named[group] | config[group] for group in _CHOSEN} | {"auto": reason}


def build_env(config: dict[str, Any]) -> Environment:
    env = _build("env", config["env"], {})
    spec_of(env)
    return env


def build_featurizer(config: dict[str, Any], env: Environment) -> FeatureMap:
    seed, spec = config["seed"], env.spec
    offered = {"space": spec.observation, "horizon": spec.horizon, "num_actions": spec.num_actions}

    def build(node: Any) -> Any:
        if isinstance(node, str):
            named = OmegaConf.create({"seed": seed, "featurizer": built_in("featurizer", node)})
            node = resolved(named)["featurizer"]
        if node.get("_target_") == "torchlmdp.features.concat":
            for name in node.keys() - {"_target_", "parts"}:
                raise InputError(unknown_setting(f"featurizer.{name}", ["parts"]))
            return concat(*map(build, _parts(node.get("parts"))))
        require_features(features := _build("featurizer", node, offered))
        return features

    torch.manual_seed(seed)  # A user's own layers draw their first weights from the global state.
    return build(config["featurizer"])


def build_algorithm(config: dict[str, Any], env: Environment) -> Algorithm:
    device = _device(config["device"])
    features = build_featurizer(config, env).to(device)
    given = {key: config[key] for key in (*BUDGETS, "seed")}
    for key in given:
        require(key not in config["algo"], f"algo.{key} is not a setting. Did you mean {key}?")
    algorithm = _build("algo", config["algo"], {"env": env, "featurizer": features, **given})
    require(
        algorithm.sampler.most_steps == config["steps"],
        f"steps does not reach {type(algorithm).__name__}. Pass it on to Algorithm's constructor.",
    )
    return algorithm


def _parts(given: Any) -> list[Any]:
    parts = list(given.values()) if isinstance(given, dict) else given
    require(
        isinstance(parts, list) and all(isinstance(part, str | dict) for part in parts),
        f"featurizer.parts must be a list such as [identity,fourier], not {given!r}.",
    )
    return parts


def _build(group: str, node: dict[str, Any], offered: dict[str, Any]) -> Any:
    """Call the node's `_target_` with its settings, and those of `offered` that it asks for."""
    settings = dict(node)
    path = settings.pop("_target_", None)
    require(isinstance(path, str), f"{group}._target_ must name a class, as in my_module.MyClass.")
    try:
        target = get_object(path)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise InputError(f"{group}._target_ {path} is not found: {cause}") from error
    signature = inspect.signature(target)
    for name, parameter in signature.parameters.items():
        key, value = f"{group}.{name}", settings.get(name, parameter.default)
        if name == "seed" and value is not parameter.default:
            settings[name] = checked_seed(key, value)
        if parameter.annotation is bool and name in settings:
            # The text "false" would count as true.
            require(isinstance(value, bool), f"{key} must be true or false, not {value!r}.")
    arguments = {name: offered[name] for name in signature.parameters if name in offered} | {
        name: _build(f"{group}.{name}", value, offered)
        if isinstance(value, dict) and "_target_" in value
        else value
        for name, value in settings.items()
    }
    try:
        signature.bind(**arguments)
    except TypeError as error:
        known = [name for name in signature.parameters if name not in offered]
        for name in settings:
            require(name in signature.parameters, unknown_setting(f"{group}.{name}", known))
        raise InputError(f"{group} is {error}.") from error
    try:
        return target(**arguments)
    except InputError as error:
        # Messages start with the argument's name, which becomes the config's key.
        name = str(error).split(maxsplit=1)[0].split("=")[0].split("[")[0]
        raise InputError(f"{group}.{error}" if name in settings else str(error)) from error


def _device(name: Any) -> torch.device:
    require(
        re.fullmatch(r"(cpu|cuda)(:(0|[1-9]\d*))?", str(name)),
        f"device must be cpu, cuda or cuda:N, not {name!r}.",
    )
    device = torch.device(name)
    if device.type == "cuda":
        require(
            (device.index or 0) < torch.cuda.device_count(),
            f"device={name} needs a CUDA GPU, and torch finds {torch.cuda.device_count()}. "
            "Use device=cpu.",
        )
    return device
