"""What a run shows in TensorBoard."""

import textwrap
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo, ProjectorConfig
from torch import Tensor
from torch.utils.tensorboard import summary

from torchlmdp import files
from torchlmdp.data.sampler import Rollout, Sampler
from torchlmdp.evaluation.codes import CodeSample
from torchlmdp.runs import storage
from torchlmdp.runs.events import EventLog
from torchlmdp.runs.layout import layout
from torchlmdp.runs.summary import kept_lines, printable, result_lines, selected_lines

EPISODES, HORIZON, ENV_STEPS = "episodes", "step", "environment steps"
_FINISHED = "run/finished"
_POINTS_PER_RUN = 100
_TEXT_WIDTH = 110


class Dashboard:
    """Logs into `folder`, going on from an earlier dashboard's `state`."""

    def __init__(
        self, folder: Path, state: dict[str, Any], config: dict[str, Any], swept: Mapping[str, Any]
    ) -> None:
        self._folder = folder
        lines = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).splitlines()
        # HParams counts a run as a success once it has the last of these.
        *hparams, self._success = _hparams(folder, config, swept)
        self._events = EventLog(folder, state, [*hparams, _text("settings", lines)])
        if not self._events.has(_FINISHED):
            self._events.add(_scalar(_FINISHED, 0))
        self._axes: dict[str, str] = dict(state.get("axes", {}))
        self._charted = len(self._axes)

    def state(self) -> dict[str, Any]:
        self.flush()
        return self._events.state() | {"axes": dict(self._axes)}

    def flush(self) -> None:
        if len(self._axes) > self._charted:  # TensorBoard shows the latest layout.
            self._charted = len(self._axes)
            self._events.add(summary.custom_scalars(layout(self._axes)))
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def scalars(
        self, values: Mapping[str, float | None], position: int, axis: str = EPISODES
    ) -> None:
        for tag, value in values.items():
            if value is not None:
                self._axes.setdefault(tag, axis)
                self._events.add(_scalar(tag, value), position)

    def episodes(self, rollout: Rollout, sampler: Sampler) -> None:
        """Log the learning episodes that `sampler` ran last, averaged so that the line reads."""
        count = len(rollout.returns)
        episodes, steps = sampler.episodes - count, sampler.steps - int(rollout.lengths.sum())
        points = min(count, max(1, _POINTS_PER_RUN * count // sampler.budget))
        for group in torch.arange(count).tensor_split(points):
            episodes += len(group)
            steps += int(rollout.lengths[group].sum())
            mean = float(rollout.returns[group].mean())
            self.scalars({"train/return": mean}, episodes)
            self.scalars({"charts/episodic_return": mean}, steps, ENV_STEPS)  # As in CleanRL.

    def histograms(self, values: Mapping[str, Tensor], position: int) -> None:
        for tag, entries in values.items():
            finite = entries[entries.isfinite()].detach().double()
            if len(finite):
                self._events.add(summary.histogram(tag, finite, 30), position)

    def text(self, tag: str, lines: Iterable[str], position: int) -> None:
        if lines := list(lines):
            self._events.add(_text(tag, lines), position)

    def finish(
        self, result: Mapping[str, Any], coverage: Sequence[float], gates: Mapping[str, float]
    ) -> None:
        """Show the result in words and figures, and mark the run as finished."""
        from torchlmdp.runs import figures  # Matplotlib is slow to import.

        episodes = result["episodes"]
        if selected := result["selected_features"]:
            lines = ["The features that the final policy reads", *selected_lines(selected)]
            self.text("features/selected", lines, episodes)
        if inputs := kept_lines(result):
            total = f"{len(inputs):,}{f' of {len(gates):,}' if gates else ''} inputs were kept"
            self.text("features/kept_inputs", [total, *inputs], episodes)
        self._image("summary", figures.summary_figure(result, coverage), episodes)
        if gates:
            self._image("summary/inputs", figures.gates_figure(gates), episodes)
        self.text("choices", map(printable, result["choices"]), episodes)
        self.text("features/rules", map(printable, result["rules"]), episodes)
        self.text("result", result_lines(result), episodes)
        self._events.add(_scalar(_FINISHED, 1), episodes)
        self._events.add(self._success)
        self.flush()

    def _image(self, tag: str, pixels: Any, position: int) -> None:
        self._events.add(summary.image(tag, pixels, dataformats="HWC"), position)

    def codes(self, samples: Sequence[CodeSample], position: int) -> None:
        """Learned codes: a figure of each sample, and the embedding projector."""
        if not samples:
            return
        from torchlmdp.runs.figures import codes_figure  # Matplotlib is slow to import.

        (self._folder / "projector").mkdir(exist_ok=True)
        embeddings = []
        for sample in samples:
            name = "all_steps" if sample.step is None else f"step_{sample.step}"
            embedding = EmbeddingInfo(tensor_name=f"codes at {name.replace('_', ' ')}")
            rows = ("\t".join(f"{value:.5g}" for value in row) for row in sample.codes.tolist())
            embedding.tensor_path = self._write_lines(f"projector/{name}_codes.tsv", rows)
            # With two columns the projector reads a header, and offers to colour by it.
            group, column = ("action", "action") if sample.step is None else ("state", "true state")
            pairs = zip(sample.groups.tolist(), sample.steps.tolist(), strict=True)
            labels = [f"{column}\tstep", *(f"{group} {number}\t{step}" for number, step in pairs)]
            embedding.metadata_path = self._write_lines(f"projector/{name}_{group}s.tsv", labels)
            self._image(f"codes/{name}", codes_figure(sample), position)
            embeddings.append(embedding)
        self._write_lines("projector_config.pbtxt", [str(ProjectorConfig(embeddings=embeddings))])

    def _write_lines(self, name: str, lines: Iterable[str]) -> str:
        files.write(self._folder / name, "".join(f"{line}\n" for line in lines).encode())
        return name


def _hparams(folder: Path, config: dict[str, Any], swept: Mapping[str, Any]) -> Iterator[Summary]:
    """Every run has the same keys, since one run sets the table's columns.

    The runs of a sweep add the keys that it varies. The table opens on five columns, and
    starts with those that are marked as differing.
    """
    values = {**swept, "seed": config["seed"]}
    values |= {key: config.get(key) or 0 for key in storage.BUDGETS}  # 0 is no limit.
    for group in storage.GROUPS:
        settings = dict(config[group])
        target = settings.pop("_target_").rsplit(".", 1)[-1]
        values[group] = settings.pop("id", target)
        values[f"settings_of_{group}"] = textwrap.shorten(
            " ".join(f"{key}={value}" for key, value in settings.items()), 200
        )
    for part in summary.hparams(values, {_FINISHED: 0, "eval/return": 0}):
        stored = part.value[0].metadata.plugin_data
        content = HParamsPluginData.FromString(stored.content)
        for column in content.experiment.hparam_infos:
            column.differs = column.name in swept
        if swept and content.HasField("session_start_info"):
            # A row named 3 would pass for a seed, and rows of one name would be averaged.
            name = "/".join(folder.parts[-2:])
            mark = zlib.crc32(bytes(folder.parent)) % 16**4
            content.session_start_info.group_name = f"{name} ({mark:04x})"
        stored.content = content.SerializeToString()
        yield part


def _scalar(tag: str, value: float) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=float(value))])


def _text(tag: str, lines: Iterable[str]) -> Summary:
    # An indented block keeps users' names from being read as Markdown or HTML, but does not wrap.
    wrapper = textwrap.TextWrapper(_TEXT_WIDTH, "    ", " " * 8, break_on_hyphens=False)
    return summary.text(tag, "\n".join(map(wrapper.fill, lines)))
