"""What a run shows in TensorBoard."""

import textwrap
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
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
from torchlmdp.algorithms.base import Algorithm
from torchlmdp.data.sampler import Rollout
from torchlmdp.evaluation.inspection import CodeSample
from torchlmdp.runs import storage
from torchlmdp.runs.events import EventLog
from torchlmdp.runs.layout import layout
from torchlmdp.runs.names import dashboard_folder, labels, run_name
from torchlmdp.runs.summary import kept_lines, printable, result_lines, selected_lines

EPISODES, HORIZON, ENV_STEPS = "episodes", "step", "environment steps"
_FINISHED = "run/finished"
_POINTS_PER_RUN = 100
_TEXT_WIDTH = 110
_COLUMNS = 4  # Of HParams. The return follows them, and one more would push it off the screen.


class Dashboard:
    """Logs a `run` folder, going on from an earlier dashboard's `state`.

    Learning is plotted against `unit`, which is that of the run's first budget.
    """

    def __init__(
        self,
        run: Path,
        algorithm: Algorithm,
        state: dict[str, Any],
        config: dict[str, Any],
        swept: Mapping[str, Any],
    ) -> None:
        self._algorithm, self._sampler = algorithm, algorithm.sampler
        self._folder = folder = dashboard_folder(run, config)
        folder.mkdir(exist_ok=True)
        lines = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).splitlines()
        # HParams counts a run as a success once it has the last of these.
        *hparams, self._success = _hparams(folder, config, swept)
        self._events = EventLog(folder, state, [*hparams, _text("settings", lines)])
        if not self._events.has(_FINISHED):
            self._events.add(_scalar(_FINISHED, 0))
        self._axes: dict[str, str] = dict(state.get("axes", {}))
        self._charted = len(self._axes)
        by_steps = config["steps"] is not None and not self._axes
        self.unit: str = state.get("unit", ENV_STEPS if by_steps else EPISODES)

    def state(self) -> dict[str, Any]:
        self.flush()
        return self._events.state() | {"axes": dict(self._axes), "unit": self.unit}

    def flush(self) -> None:
        if len(self._axes) > self._charted:  # TensorBoard shows the latest layout.
            self._charted = len(self._axes)
            self._events.add(summary.custom_scalars(layout(self._axes)))
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def scalars(
        self, values: Mapping[str, float | None], axis: str, position: int | None = None
    ) -> None:
        """Plot those that are not None, by default at what has been spent."""
        position = self._spent(axis) if position is None else position
        for tag, value in values.items():
            if value is not None:
                self._axes.setdefault(tag, axis)
                self._events.add(_scalar(tag, value), position)

    def episodes(self, rollout: Rollout) -> None:
        """Log those of the latest episodes that were not cut, averaged in groups."""
        count, sampler = len(rollout.returns), self._sampler
        episodes, steps = sampler.episodes - count, sampler.steps - int(rollout.lengths.sum())
        points = min(count, max(1, _POINTS_PER_RUN * count // sampler.budget))
        for group in torch.arange(count).tensor_split(points):
            episodes += len(group)
            steps += int(rollout.lengths[group].sum())
            if len(returns := rollout.returns[group[~rollout.cut[group]]]):
                mean = float(returns.mean())
                position = steps if self.unit == ENV_STEPS else episodes
                self.scalars({"train/return": mean}, self.unit, position)
                self.scalars({"charts/episodic_return": mean}, ENV_STEPS, steps)  # As in CleanRL.

    def histograms(self, values: Mapping[str, Tensor]) -> None:
        for tag, entries in values.items():
            if len(finite := entries[entries.isfinite()].detach().double()):
                self._events.add(summary.histogram(tag, finite, 30), self._spent(self.unit))

    def cover(self) -> None:
        """Draw the anchors and the latest paths, if the algorithm explores by a `CoverHead`."""
        explorer = getattr(self._algorithm, "explorer", None)
        if explorer and explorer.head:
            from torchlmdp.runs import figures  # Matplotlib is slow to import.

            pixels = figures.cover_figure(explorer.sketch(), self._sampler.steps)
            self._image("cover", pixels, self.unit)

    def finish(
        self,
        result: Mapping[str, Any],
        coverage: Sequence[float],
        gates: Mapping[str, float],
        samples: Sequence[CodeSample],
        episode: Sequence[tuple[str, Tensor]],
    ) -> None:
        """Show the result in words and figures, and mark the run as finished."""
        from torchlmdp.runs import figures  # Matplotlib is slow to import.

        self.cover()
        self._image("summary", figures.summary_figure(result, coverage, self.unit == ENV_STEPS))
        self._image("summary/episode", figures.episode_figure(episode))
        for sample in samples:
            self._image(f"codes/{sample.name}", figures.codes_figure(sample))
        if samples:
            self._project(samples)
        if gates:
            self._image("summary/inputs", figures.gates_figure(gates))
        inputs = kept_lines(result)
        kept = f"{len(inputs):,}{f' of {len(gates):,}' if gates else ''} inputs were kept"
        selected = selected_lines(result["selected_features"])
        for tag, heading, lines in (
            ("features/selected", ["The features that the final policy reads"], selected),
            ("features/kept_inputs", [kept], inputs),
            ("choices", [], result["choices"]),
            ("features/rules", [], result["rules"]),
            ("result", [], result_lines(result)),
        ):
            if lines:
                self._events.add(_text(tag, [*heading, *lines]), result["episodes"])
        self._events.add(_scalar(_FINISHED, 1), result["episodes"])
        self._events.add(self._success)
        self.flush()

    def _spent(self, axis: str) -> int:
        return self._sampler.steps if axis == ENV_STEPS else self._sampler.episodes

    def _image(self, tag: str, pixels: Any, axis: str = EPISODES) -> None:
        self._events.add(summary.image(tag, pixels, dataformats="HWC"), self._spent(axis))

    def _project(self, samples: Sequence[CodeSample]) -> None:
        """Write the files of the embedding projector."""
        (self._folder / "projector").mkdir(exist_ok=True)
        embeddings = []
        for sample in samples:
            name = sample.name
            embedding = EmbeddingInfo(tensor_name=f"codes at {name.replace('_', ' ')}")
            rows = ("\t".join(f"{value:.5g}" for value in row) for row in sample.codes.tolist())
            embedding.tensor_path = self._write_lines(f"projector/{name}_codes.tsv", rows)
            # With two columns the projector reads a header, and offers to colour by it.
            group, column = ("action", "action") if sample.step is None else ("state", "true state")
            pairs = zip(sample.groups.tolist(), sample.steps.tolist(), strict=True)
            labels = [f"{column}\tstep", *(f"{group} {number}\t{step}" for number, step in pairs)]
            embedding.metadata_path = self._write_lines(f"projector/{name}_{group}s.tsv", labels)
            embeddings.append(embedding)
        self._write_lines("projector_config.pbtxt", [str(ProjectorConfig(embeddings=embeddings))])

    def _write_lines(self, name: str, lines: Iterable[str]) -> str:
        files.write(self._folder / name, "".join(f"{line}\n" for line in lines).encode())
        return name


def _hparams(folder: Path, config: dict[str, Any], swept: Mapping[str, Any]) -> Iterator[Summary]:
    """A row of the HParams table. The keys that a sweep varies come first, marked as differing."""
    settings = {key: config[key] for key in (*storage.BUDGETS, "featurizer", "algo", "env")}
    words = (f"{key}={value}" for key, value in storage.flat(settings).items() if value is not None)
    columns = {**swept, **labels(config), "settings": " ".join(words)}
    values = dict(islice(columns.items(), max(_COLUMNS, len(swept))))
    for part in summary.hparams(values, {"eval/return": 0, _FINISHED: 0}):
        stored = part.value[0].metadata.plugin_data
        content = HParamsPluginData.FromString(stored.content)
        for column in content.experiment.hparam_infos:
            column.differs = column.name in swept
        if content.HasField("session_start_info"):
            mark = zlib.crc32(bytes(folder)) % 16**4  # Rows of one name would be averaged.
            content.session_start_info.group_name = f"{run_name(config)} ({mark:04x})"
        stored.content = content.SerializeToString()
        yield part


def _scalar(tag: str, value: float) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=float(value))])


def _text(tag: str, lines: Iterable[str]) -> Summary:
    # An indented block keeps users' names from being read as Markdown or HTML, but does not wrap.
    wrapper = textwrap.TextWrapper(_TEXT_WIDTH, "    ", " " * 8, break_on_hyphens=False)
    return summary.text(tag, "\n".join(wrapper.fill(printable(line)) for line in lines))
