"""Fine-tuning pretrained models: ES with default options, against MeZO and Adam.

    python benchmarks/finetune.py --data DIRECTORY_OF_SST2
    python benchmarks/finetune.py --device cuda --stages memory throughput    # needs no download

The methods are timed in turn, and each then trains for the number of steps that fit its time.
Every finished configuration is saved in `--out`, and a later run skips it.
"""

import argparse
import contextlib
import copy
import itertools
import json
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from finetune_task import Float32Products, PromptClassifier, create_step, load_splits
from measure import (
    describe_conditions,
    format_number,
    format_table,
    measure_median_seconds,
    measure_peak_bytes,
    measure_seconds,
)

from torch_dfo import ES

STAGES = ("memory", "throughput", "timing", "training", "precision")
METHODS = ("ES", "MeZO", "Adam")
MODELS = ("google-bert/bert-base-uncased", "openai-community/gpt2")
BATCH_SIZES = {"ES": 4, "MeZO": 16, "Adam": 16}
CANDIDATES_PER_STEP = {"ES": 9, "ES, memory_budget=16 GiB": 9, "MeZO": 2}
FIXED_RATES = {"ES": 1.0, "Adam": 3e-5}  # the default, and a usual one for BERT
INITIAL_RATE, INITIAL_LORA_RATE = 3e-5, 3e-3  # where the search for MeZO's rate starts
LARGE_MEMORY_BUDGET = 16 * 2**30
# The fractions of --seconds after which each method is evaluated.
EVALUATION_TIMES = {"ES": (1 / 2,), "MeZO": (1,), "Adam": (1 / 2,)}
TRIAL_FRACTION = 1 / 6
# ES's steps differ in cost, and repeat after this many: without and with pooled layers.
CYCLE_STEP_COUNT, POOLED_CYCLE_STEP_COUNT = 6, 48


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, options.device
        self.lora_choices = [name == "LoRA" for name in options.weights]
        self.path = options.out / f"finetune-{torch.device(self.device).type}.json"
        self.results = json.loads(self.path.read_text()) if self.path.exists() else {}

    def get_result(self, compute: Callable[[], Any], *key: object) -> Any:
        """The saved result for `key`, which is computed and saved if there is none."""
        if (name := " | ".join(map(str, key))) not in self.results:
            self.results[name] = compute()
            print(name, self.results[name], flush=True)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.with_suffix(".tmp").write_text(json.dumps(self.results, indent=1))
            self.path.with_suffix(".tmp").replace(self.path)
        return self.results[name]

    def select_products(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        is_emulated = self.device == "cpu" and dtype != "float32"
        return Float32Products() if is_emulated else contextlib.nullcontext()

    def create_gpt2(self, dtype: str, **config: int) -> tuple[torch.nn.Module, Callable[[], Any]]:
        """GPT-2 with random weights, and its language-modelling loss on a random batch."""
        torch.manual_seed(0)
        with torch.device(self.device):
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))
            ids = torch.randint(model.config.vocab_size, self.options.shape)
        model.to(getattr(torch, dtype)).eval()
        return model, lambda: model(ids, labels=ids, use_cache=False).loss

    def measure_memory(self, method: str, dtype: str) -> int:
        """The bytes of the weights, plus the largest rise in two steps."""

        def run_steps(model: torch.nn.Module, closure: Callable[[], Any]) -> None:
            if method == "inference":
                torch.no_grad()(closure)()
                return
            step = create_step(method, model, 1e-6, 0, False)
            step(closure), step(closure)

        with self.select_products(dtype):
            run_steps(*self.create_gpt2(dtype, n_layer=1, n_embd=12))  # loads the code
            model, closure = self.create_gpt2(dtype)
            rise = measure_peak_bytes(partial(run_steps, model, closure), self.device)
        return rise + sum(param.nbytes for param in model.parameters())

    def report_memory(self) -> str:
        rows = []
        for dtype in self.options.dtypes:
            key = "memory", dtype, self.options.shape
            peaks = [
                self.get_result(partial(self.measure_memory, method, dtype), *key, method)
                for method in ("inference", *METHODS)
            ]
            rows.append([dtype, *(f"{p / 2**20:,.0f} ({p / peaks[0]:.2f})" for p in peaks)])
        return format_table(["GPT-2, peak MiB (÷ inference)", "Inference", *METHODS], rows)

    def measure_throughput(self, dtype: str) -> dict[str, float]:
        def run_cycle(step: Callable[[Any], object], closure: Callable[[], Any]) -> None:
            for _ in range(CYCLE_STEP_COUNT):
                step(closure)

        runs = {}
        for method in CANDIDATES_PER_STEP:
            model, closure = self.create_gpt2(dtype)
            if method in METHODS:
                step = create_step(method, model, 1e-7, 0, False)
            else:
                step = ES(model.parameters(), memory_budget=LARGE_MEMORY_BUDGET).step
            runs[method] = partial(run_cycle, step, closure)
            for _ in range(0 if self.device == "cpu" else 10):
                runs[method]()
        seconds = measure_median_seconds(runs, seconds_per_run=6)
        return {
            method: CYCLE_STEP_COUNT * count / seconds[method]
            for method, count in CANDIDATES_PER_STEP.items()
        }

    def report_throughput(self) -> str:
        rows = []
        for dtype in ["float32"] if self.device == "cpu" else self.options.dtypes:
            key = "throughput", dtype, self.options.shape
            rates = self.get_result(partial(self.measure_throughput, dtype), *key)
            rows.append([dtype, *map(format_number, rates.values())])
        return format_table(["GPT-2, candidates a second", *CANDIDATES_PER_STEP], rows)

    def start_run(
        self, name: str, use_lora: bool, method: str, lr: float, seed: int, dtype: str = "float32"
    ) -> tuple[PromptClassifier, Callable[[], object]]:
        """A fresh model, and a function that takes a step on the next batch."""
        torch.manual_seed(seed)
        model = PromptClassifier(name, use_lora).to(self.device, getattr(torch, dtype))
        closures = model.generate_closures(self.get_split("train"), BATCH_SIZES[method], seed)
        step = create_step(method, model, lr, seed, use_lora)

        def run_step() -> None:
            with self.select_products(dtype):
                step(next(closures))

        return model, run_step

    def get_split(self, name: str) -> list[tuple[str, int]]:
        return load_splits(self.options.data, self.options.test_count)[name]

    def measure_step_seconds(self, name: str, use_lora: bool) -> dict[str, float]:
        """The mean over a run's first steps, in which ES verifies its trace most often."""
        runs = {}
        for method in get_methods(self.options.methods, use_lora):
            model, runs[method] = self.start_run(name, use_lora, method, 1e-7, 0)
            if method != "ES":  # too few steps are timed to average over the batches' lengths
                closure = model.create_typical_closure(self.get_split("train"), BATCH_SIZES[method])
                runs[method] = partial(create_step(method, model, 1e-7, 0, use_lora), closure)
            if self.device != "cpu":  # the first launches load the kernels
                runs[method]()
        times: dict[str, list[float]] = {method: [] for method in runs}
        es_step_count = CYCLE_STEP_COUNT if use_lora else POOLED_CYCLE_STEP_COUNT // 3
        for method in [*runs] * 3:
            turn_start = len(times[method])
            while sum(times[method][turn_start:]) < self.options.timing_seconds / 3:
                for _ in range(es_step_count if method == "ES" else 1):
                    times[method].append(measure_seconds(runs[method]))
        return {method: statistics.mean(values) for method, values in times.items()}

    def get_step_seconds(self, name: str, use_lora: bool, method: str) -> float:
        """A method keeps its first timing, on which the step counts of its saved runs depend."""
        key, measure = (
            ("timing", name, use_lora),
            partial(self.measure_step_seconds, name, use_lora),
        )
        return self.get_result(
            lambda: self.get_result(measure, *key, self.options.methods)[method], *key, method
        )

    def report_timing(self) -> str:
        rows = [
            [name, "LoRA" if use_lora else "all", method, f"{seconds:.3f}"]
            for name, use_lora in itertools.product(self.options.models, self.lora_choices)
            for method in get_methods(self.options.methods, use_lora)
            for seconds in [self.get_step_seconds(name, use_lora, method)]
        ]
        return format_table(["Model", "Weights", "Method", "Seconds a step"], rows)

    def get_curve(self, split: str, step_counts: list[int], *run: Any) -> list[dict[str, float]]:
        """The metrics, computed in float32, after each number of steps of `start_run(*run)`."""

        def train_model() -> list[dict[str, float]]:
            (model, step), curve = self.start_run(*run), []
            for start, stop in itertools.pairwise([0, *step_counts]):
                for _ in range(start, stop):
                    step()
                is_float32 = next(model.parameters()).dtype == torch.float32
                evaluated = model if is_float32 else copy.deepcopy(model).float()
                curve.append(evaluated.compute_metrics(sentences))
            return curve

        sentences = self.get_split(split)
        return self.get_result(train_model, split, len(sentences), step_counts, *run)

    def count_steps(self, name: str, use_lora: bool, method: str, fraction: float) -> int:
        return int(fraction * self.options.seconds / self.get_step_seconds(name, use_lora, method))

    def choose_rates(self, name: str, use_lora: bool, method: str) -> list[float]:
        """Short trials at rates a factor of √10 apart, until the best has a worse one each side."""
        if method in FIXED_RATES:
            return [FIXED_RATES[method]]
        step_count = self.count_steps(name, use_lora, method, TRIAL_FRACTION)
        initial_rate = INITIAL_LORA_RATE if use_lora else INITIAL_RATE

        def get_rate(exponent: int) -> float:
            return float(f"{initial_rate * 10 ** (exponent / 2):.0e}")

        def get_loss(exponent: int) -> float:
            run = name, use_lora, method, get_rate(exponent), 100
            loss = self.get_curve("validation", [step_count], *run)[0]["loss"]
            return loss if math.isfinite(loss) else math.inf

        best = 0
        while (better := min((best, best - 1, best + 1), key=get_loss)) != best:
            best = better
        # The best rate of stochastic descent falls as 1 / √steps, and a whole run has more steps.
        return [float(f"{get_rate(best) * math.sqrt(TRIAL_FRACTION):.1e}"), get_rate(best)]

    def get_untrained_metrics(self, name: str) -> dict[str, float]:
        return self.get_curve("test", [0], name, False, "Adam", 0.0, 0)[0]

    def report_training(self) -> str:
        rows = []
        for name in self.options.models:
            rows.append([name, "untrained", "", "", "0", "0"])
            rows[-1] += format_metrics([self.get_untrained_metrics(name)])
            for use_lora in self.lora_choices:
                for method in get_methods(self.options.methods, use_lora):
                    for lr in self.choose_rates(name, use_lora, method):
                        rows += self.compute_training_rows(name, use_lora, method, lr)
        header = ["Model", "Method", "Weights", "lr", "Seconds", "Steps"]
        return format_table([*header, "Test loss by seed", "Accuracy"], rows)

    def compute_training_rows(
        self, name: str, use_lora: bool, method: str, lr: float
    ) -> list[list[str]]:
        fractions = EVALUATION_TIMES[method]
        counts = [self.count_steps(name, use_lora, method, fraction) for fraction in fractions]
        seeds = self.options.seeds[: 1 if use_lora or method == "Adam" else None]
        curves = [self.get_curve("test", counts, name, use_lora, method, lr, s) for s in seeds]
        labels = [name, method, "LoRA" if use_lora else "all", f"{lr:g}"]
        return [
            [*labels, f"{fraction * self.options.seconds:.0f}", str(count), *format_metrics(points)]
            for fraction, count, *points in zip(fractions, counts, *curves, strict=True)
        ]

    def report_precision(self) -> str:
        """ES's decrease of the test loss in each dtype, after equally many steps."""
        rows = []
        for name in self.options.models:
            counts = [self.count_steps(name, False, "ES", f) for f in EVALUATION_TIMES["ES"]]
            initial_loss, gains = self.get_untrained_metrics(name)["loss"], []
            for steps, dtype in ((counts, ()), (counts[-1:], ("bfloat16",))):
                runs = [(name, False, "ES", 1.0, seed, *dtype) for seed in self.options.seeds]
                losses = [self.get_curve("test", steps, *run)[-1]["loss"] for run in runs]
                gains.append(initial_loss - statistics.mean(losses))
            rows.append([name, str(counts[-1]), *(f"{gain:.3f}" for gain in gains)])
            rows[-1].append(f"{gains[1] / gains[0]:.0%}")
        return format_table(["Model", "Steps", "Gain in float32", "In bfloat16", "Ratio"], rows)


def get_methods(methods: Sequence[str], use_lora: bool) -> list[str]:
    return [method for method in methods if method != "Adam" or not use_lora]


def format_metrics(points: list[dict[str, float]]) -> list[str]:
    accuracy = statistics.mean(point["accuracy"] for point in points)
    return [", ".join(f"{point['loss']:.3f}" for point in points), f"{accuracy:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names or directories")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--weights", nargs="+", choices=("all", "LoRA"), default=["all", "LoRA"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="of GPT-2")
    parser.add_argument("--shape", type=int, nargs=2, default=[4, 32], help="of GPT-2's batch")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=180.0, help="of a run of MeZO")
    parser.add_argument("--timing-seconds", type=float, default=12.0, help="for each method")
    parser.add_argument("--test-count", type=int, default=400, help="sentences")
    parser.add_argument("--data", type=Path, default=Path("../shared/data/sst2"))
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    benchmark = Benchmark(options)
    tables = [getattr(benchmark, f"report_{stage}")() for stage in options.stages]
    print(describe_conditions(options.device, "transformers"), *tables, sep="\n\n")


if __name__ == "__main__":
    main()
