"""The training loop: Algorithm 1 of the mining paper, as a resumable sequence of train, validate and mine tasks."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from threading import Event

import jax
import numpy as np

from tfds_thz.errors import InputError
from thz_jax.data.dataset import Dataset, compute_native_size
from thz_jax.data.leakage import check_train_overlap
from thz_jax.data.pipeline import PhaseBatches
from thz_jax.data.prefetch import prefetch_map
from thz_jax.data.sampling import TrainingSet
from thz_jax.data.scans import ScanSet
from thz_jax.data.transforms.compose import augment_batch
from thz_jax.detectors.interface import Losses, Variables, init_variables
from thz_jax.devices import distributed
from thz_jax.devices.sharding import DataParallelSharding, choose_microbatch_count
from thz_jax.inference.model_file import ModelCard, check_model_can_be_saved, round_trip_weights, save_model
from thz_jax.metrics.voc import compute_mean_ap
from thz_jax.training import hem
from thz_jax.training.async_writer import AsyncWriter, defer_interrupts, should_save_checkpoint
from thz_jax.training.eval_loop import EvalLoop, EvalOutput
from thz_jax.training.initialization import load_initial_weights
from thz_jax.training.loop_state import HistoryRow, LoopState, StepSchedule, Task
from thz_jax.training.monitor import (
    HistoryCallback,
    TrainingMonitor,
    estimate_cpu_seconds_per_image,
    get_primary_logger,
    warn_about_rare_classes,
)
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.settings import Settings, TrainSettings
from thz_jax.training.starting_model import StartingModel, choose_input_size, load_starting_model
from thz_jax.training.step import (
    TrainState,
    TrainStep,
    create_train_state,
    make_learning_rate_schedule,
    make_optimizer,
    make_train_step,
)
from thz_jax.training.teacher import Teacher, load_teacher

logger = get_primary_logger(__name__)

_MAX_STEPS_IN_FLIGHT = 2
"""The host reads each loss this many steps late, so that the device never waits for the host."""
_MAX_STEPS_PER_HISTORY_ROW = 50


class Trainer:
    """Trains one run. The constructor restores the latest checkpoint, or initializes the weights if there is none.

    Every process of a distributed job must make the same calls. Only process 0 accesses the run directory.

    Args:
      settings: the resolved config.
      dataset: provides the train and val splits.
      run_directory: where checkpoints, the history and the model file are written.

    Attributes:
      starting_model: the model that `train.init_from` names, if the run compares its result with it.
    """

    def __init__(self, settings: Settings, dataset: Dataset, run_directory: RunDirectory) -> None:
        # The dataset may have inferred the class names from its annotations.
        settings = run_directory.inherit_settings(settings).with_overrides(data={"classes": dataset.settings.classes})
        self.settings = settings
        self.dataset = dataset
        self.run_directory = run_directory
        for split in ("train", "val"):
            if all(record.difficult.all() for record in dataset.get_split(split)):
                raise InputError(
                    f"the {split} split contains no annotated object. Training requires at least one in train, and "
                    "one in val for model selection; objects marked as difficult do not count."
                )

        train_records = dataset.get_split("train")
        val_records = dataset.get_split("val")
        default_hw = compute_native_size(train_records)
        self.starting_model: StartingModel | None = None
        if settings.train.compares_with_start:
            self.starting_model = load_starting_model(
                settings.train.init_from, run_directory.starting_model_file, run_directory.latest.has_checkpoint
            )
            default_hw = choose_input_size(default_hw, self.starting_model.card.input_hw)
        height, width = settings.data.input_size or default_hw
        self.canvas_hw = (height, width)
        self.train_image_hw = settings.augment.crop_size or self.canvas_hw
        read_pixels = dataset.reader.read_pixels
        cache_mb = settings.data.cache_mb
        max_objects = max(len(record.labels) for record in (*train_records, *val_records))
        self.train_scans = ScanSet(train_records, read_pixels, self.canvas_hw, cache_mb, max_objects)
        self.val_scans = ScanSet(val_records, read_pixels, self.canvas_hw, cache_mb // 8, max_objects)

        train = settings.train.scale_learning_rate(sum(len(record.labels) for record in train_records))
        self.schedule = StepSchedule(settings, len(train_records))
        total_steps = self.schedule.total_steps
        self.learning_rates = np.asarray(make_learning_rate_schedule(train, total_steps)(np.arange(total_steps)))
        self.model_settings = settings.model.fitted_to(self.train_scans.compute_object_sizes_wh())
        self.detector = self.model_settings.build_with_precision(train.precision, len(dataset.classes))
        microbatch_count = train.accumulate or choose_microbatch_count(train.batch_size, math.prod(self.train_image_hw))
        self.sharding = DataParallelSharding(train.batch_size, microbatch_count)
        self.eval_loop = EvalLoop(self.detector, self.canvas_hw, settings.data.workers)
        self._writer = AsyncWriter()
        self._should_save_model = False

        checkpoint = distributed.run_on_primary(self._restore_state)
        self.teacher = self._load_teacher(checkpoint[1] if checkpoint else None)
        host_state, self.loop_state = checkpoint or distributed.run_on_primary(self._init_state)
        if self.loop_state.next_task != "finish":
            self.loop_state.is_teacher_dropped = bool(train.teacher) and self.teacher is None
        self.state = self.sharding.replicate_state(host_state)
        self.train_step = self._build_train_step(train)
        fingerprints = {record.fingerprint for record in train_records}.union(self.loop_state.inherited_fingerprints)
        self.train_fingerprints = tuple(sorted(fingerprints))
        for split in ("val", *settings.eval.splits):
            check_train_overlap(self.train_fingerprints, dataset.get_split(split), split)

    def _load_teacher(self, restored_state: LoopState | None) -> Teacher | None:
        """Returns the teacher, or None if the remaining steps use none. `restored_state` is None for a new run."""
        if restored_state and (restored_state.is_teacher_dropped or restored_state.next_task == "finish"):
            return None
        copy_path = self.run_directory.teacher_file
        return load_teacher(self.settings, self.canvas_hw, copy_path, is_resumed=restored_state is not None)

    def _build_train_step(self, scaled_settings: TrainSettings) -> TrainStep:
        """Builds the step with the learning rate of `scaled_settings`. Outputs of new classes use the config's."""
        new_outputs = self.loop_state.new_outputs
        scaled_rate = scaled_settings.learning_rate
        config_rate = self.settings.train.learning_rate
        if scaled_rate < config_rate:
            exception = ", except for the outputs of new classes" if new_outputs else ""
            logger.info(
                f"Fine-tuning with the learning rate reduced from {config_rate:.2g} to {scaled_rate:.2g}{exception}, "
                f"because the train split has fewer than train.full_rate_objects={scaled_settings.full_rate_objects} "
                "objects. Set that field to 0 to disable the reduction."
            )
        optimizer = make_optimizer(
            scaled_settings,
            self.schedule.total_steps,
            new_class_columns=new_outputs,
            new_class_multiplier=config_rate / scaled_rate,
        )
        teacher = None
        if self.teacher:
            teacher = (self.teacher.detector, self.sharding.replicate_state(self.teacher.variables))
        return make_train_step(
            self.detector,
            optimizer,
            scaled_settings,
            seed=self.settings.seed,
            microbatch_count=self.sharding.microbatch_count,
            augment=partial(augment_batch, self.settings.augment),
            teacher=teacher,
        )

    def _create_train_state(self, variables: Variables) -> TrainState:
        train = self.settings.train
        return create_train_state(variables, make_optimizer(train, self.schedule.total_steps), train.average_decay)

    def _restore_state(self) -> tuple[TrainState, LoopState] | None:
        template = jax.eval_shape(lambda: self._create_train_state(init_variables(self.detector, jax.random.key(0))))
        check_model_can_be_saved(self.model_settings, template.variables)
        checkpoint = self.run_directory.latest.restore(template)
        if checkpoint is None:
            return None
        state, record = checkpoint
        loop_state = LoopState.from_record(record)
        message = f"Resuming {self.run_directory.path} at step {loop_state.step}."
        logger.info(self.run_directory.replace_local_paths(message))
        return state, loop_state

    def _init_state(self) -> tuple[TrainState, LoopState]:
        initial_weights = load_initial_weights(self.detector, self.settings)
        warn_about_rare_classes(self.dataset, initial_weights.known_classes)
        teacher_fingerprints = self.teacher.card.trained_on if self.teacher else ()
        loop_state = LoopState(
            scan_indices=list(range(len(self.train_scans))),
            inherited_fingerprints=[*initial_weights.seen_scans, *teacher_fingerprints],
            new_outputs=initial_weights.new_outputs,
        )
        return jax.device_get(jax.jit(self._create_train_state)(initial_weights.variables)), loop_state

    def run(self, callbacks: Sequence[HistoryCallback] = ()) -> tuple[ModelCard, Variables]:
        """Runs all remaining tasks, and calls `callbacks` with each new history row.

        Returns:
          The uncalibrated card and the variables that `train.keep` selected, quantized as in the model file.
        """
        self.run_until("finish", callbacks)
        variables, step = self._load_best_checkpoint()
        card = self._build_model_card(step)
        return card, round_trip_weights(card, variables)

    def _load_best_checkpoint(self) -> tuple[Variables, int]:
        """Returns the variables that `train.keep` has selected so far, and their step."""
        store = self.run_directory.best
        distributed.run_on_primary(self._writer.wait)
        checkpoint = distributed.run_on_primary(lambda: store.restore(self.state.inference_variables))
        if checkpoint is None:
            raise InputError(f"the best checkpoint is missing from {store.directory}")
        variables, record = checkpoint
        return variables, record["step"]

    def run_until(self, stop_task: Task, callbacks: Sequence[HistoryCallback] = ()) -> None:
        """Runs tasks, with a checkpoint after each, until the next one is `stop_task` or the run is finished."""
        loop_state = self.loop_state
        # A sweep may have initialized a run without mining from the stage one of a run with mining.
        if loop_state.next_task == "mine" and self.schedule.round_count == 0:
            loop_state.next_task = "finish"
        if loop_state.next_task in (stop_task, "finish"):
            return

        train = self.settings.train
        final_step = self._get_final_step(stop_task)
        logger.info(
            f"Training on {self.schedule.scan_count} scans for at most {final_step} steps, "
            f"on {self.sharding.describe_devices()}."
        )
        seconds_per_image = estimate_cpu_seconds_per_image(self.detector, self.state.variables, self.train_image_hw)
        monitor = TrainingMonitor(self.run_directory.path, loop_state.step, final_step, self.settings, callbacks)
        with contextlib.closing(monitor), self._flush_writer_on_exit():
            monitor.warn_if_long((final_step - loop_state.step) * train.batch_size * seconds_per_image)
            while (task := loop_state.next_task) not in (stop_task, "finish"):
                # Validation and mining start from a checkpoint and do no training, so they can be interrupted at once.
                if task == "validate":
                    self._run_validation(monitor)
                elif task == "mine":
                    self._run_mining(monitor)
                with defer_interrupts() as interrupt_event:
                    if task == "train":
                        phase_name = f"round {loop_state.round}" if loop_state.round else "stage one"
                        monitor.start_steps(phase_name, self._get_final_step(stop_task))
                        self._run_train_steps(monitor, interrupt_event)
                    distributed.run_on_primary(self._save_checkpoint)

    def _get_final_step(self, stop_task: Task) -> int:
        """Returns the last step of the current phase if `stop_task` is "mine", otherwise that of the run.

        Assumes that no phase stops early.
        """
        round_number = self.loop_state.round
        phase_end = self.loop_state.phase_start + self.schedule.count_steps(round_number)
        if stop_task == "mine":
            return phase_end
        return phase_end + self.schedule.count_steps_after(round_number)

    @contextlib.contextmanager
    def _flush_writer_on_exit(self) -> Iterator[None]:
        """Waits for the pending write when the block exits, also after an exception."""
        try:
            yield
        except BaseException:
            self._writer.wait()
            raise
        distributed.run_on_primary(self._writer.wait)

    def _save_checkpoint(self) -> None:
        """Copies the state to the host, because the next step donates its buffers, and writes it in the background."""
        run_directory = self.run_directory
        loop_state = self.loop_state.model_copy(deep=True)
        state = jax.tree.map(np.array, jax.copy_to_host_async(self.state))
        should_save_model = self._should_save_model
        self._should_save_model = False

        def write_files() -> None:
            if should_save_model:
                record = {"step": loop_state.step, "val_map": loop_state.history[-1].val_map}
                run_directory.best.save(state.inference_variables, record)
                save_model(run_directory.model_file, self._build_model_card(loop_state.step), state.inference_variables)
            run_directory.write_history(loop_state.history)
            run_directory.latest.save(state, loop_state.model_dump(mode="json"))
            run_directory.sync_to_remote()

        self._writer.submit(write_files)

    def make_phase_batches(self) -> PhaseBatches:
        """Returns the batches of the current phase, indexed by the step within the phase."""
        loop_state = self.loop_state
        settings = self.settings
        training_set = TrainingSet(loop_state.scan_indices, loop_state.regions, settings.hem.regions)
        seed = (settings.seed, loop_state.round)
        return PhaseBatches(
            self.train_scans,
            training_set,
            settings.augment,
            seed,
            settings.train.batch_size,
            self.schedule.count_steps_per_epoch(loop_state.round),
            self.sharding.local_rows,
            self._empty_scan_indices,
        )

    @property
    def _empty_scan_indices(self) -> list[int]:
        """The train scans that provide backgrounds and false alarms. If empty, annotations are assumed complete."""
        return self.train_scans.empty_indices if self.loop_state.uses_empty_scans_only else []

    def _run_train_steps(self, monitor: TrainingMonitor, interrupt_event: Event) -> None:
        """Trains until validation or a checkpoint is due, or the run is interrupted."""
        loop_state = self.loop_state
        validation_step = self.schedule.get_next_validation_step(loop_state.round, loop_state.phase_step)
        phase_steps = range(loop_state.phase_step, validation_step)
        checkpoint_deadline_s = time.monotonic() + 60 * self.settings.train.checkpoint_minutes
        pending_losses: deque[Losses] = deque()
        batches = prefetch_map(self.make_phase_batches().__getitem__, phase_steps, self.settings.data.workers)
        with contextlib.closing(batches):
            for phase_step, batch in zip(phase_steps, monitor.measure_input_wait(batches), strict=True):
                self.state, losses = self.train_step(self.state, self.sharding.shard_batch(batch))
                self._writer.mark_pending()
                pending_losses.append(jax.copy_to_host_async(losses))
                if len(pending_losses) > _MAX_STEPS_IN_FLIGHT:
                    self._record_step(pending_losses.popleft(), validation_step, monitor)
                must_stop = interrupt_event.is_set() or self._writer.has_failed
                if should_save_checkpoint(phase_step, must_stop, checkpoint_deadline_s):
                    break
        for losses in pending_losses:
            self._record_step(losses, validation_step, monitor)
        if loop_state.phase_step == validation_step:
            loop_state.next_task = "validate"

    def _record_step(self, losses: Losses, validation_step: int, monitor: TrainingMonitor) -> None:
        """Checks that a step's loss is finite, advances the step count, and appends a history row if one is due."""
        loop_state = self.loop_state
        loss_terms = {name: float(value) for name, value in losses.items()}
        total_loss = sum(loss_terms.values())
        if not math.isfinite(total_loss):
            raise InputError(
                f"the loss is not finite at step {loop_state.step + 1}, so training stops; the last checkpoint is "
                f"kept. Try a train.learning_rate below {self.settings.train.learning_rate:g} in a new --workdir."
            )
        loop_state.step += 1
        loop_state.unlogged_losses.append(loss_terms)
        monitor.record_step(total_loss)
        steps_per_row = max(1, min(_MAX_STEPS_PER_HISTORY_ROW, self.schedule.count_steps(loop_state.round) // 10))
        if loop_state.phase_step % steps_per_row == 0 or loop_state.phase_step == validation_step:
            row = self._build_history_row()
            loop_state.history.append(row)
            loop_state.unlogged_losses.clear()
            monitor.write_history_row(row)
            if loop_state.phase_step < validation_step:  # otherwise the row still lacks its val mAP
                monitor.call_callbacks(row)

    def _build_history_row(self) -> HistoryRow:
        """Returns the row for the current step, with losses averaged over the steps since the previous row."""
        loop_state = self.loop_state
        step_losses = loop_state.unlogged_losses
        return HistoryRow(
            step=loop_state.step,
            round=loop_state.round,
            epoch=round(loop_state.phase_step / self.schedule.count_steps_per_epoch(loop_state.round), 3),
            loss=float(np.mean([sum(terms.values()) for terms in step_losses])),
            loss_terms={
                name: float(np.mean([terms[name] for terms in step_losses if name in terms]))
                for name in step_losses[-1]
            },
            learning_rate=float(self.learning_rates[min(loop_state.step, len(self.learning_rates)) - 1]),
        )

    def _run_validation(self, monitor: TrainingMonitor) -> None:
        """Computes the val mAP, updates model selection and early stopping, and sets the next task."""
        loop_state = self.loop_state
        train = self.settings.train
        outputs = self.eval_loop(self.state.inference_variables, self.val_scans, "validating")
        detections = [output.detections for output in outputs]
        val_map = compute_mean_ap(self.val_scans.records, detections, len(self.dataset.classes))
        loop_state.history[-1].val_map = val_map
        monitor.write_scalar("val/map", val_map, loop_state.step)
        monitor.call_callbacks(loop_state.history[-1])
        logger.info(f"step {loop_state.step}: loss {loop_state.history[-1].loss:.3f}, val mAP {100 * val_map:.1f}")

        # A model whose mAP is still 0 has not converged, so early stopping does not count these validations.
        if val_map > loop_state.best_map or loop_state.best_map == 0:
            loop_state.validations_since_best = 0
        else:
            loop_state.validations_since_best += 1
        self._should_save_model = val_map >= loop_state.best_map or train.keep == "last"
        loop_state.best_map = max(loop_state.best_map, val_map)

        should_stop_early = loop_state.round == 0 and 0 < train.patience <= loop_state.validations_since_best
        if loop_state.phase_step < self.schedule.count_steps(loop_state.round) and not should_stop_early:
            loop_state.next_task = "train"
        elif loop_state.round < self.schedule.round_count:
            loop_state.next_task = "mine"
        else:
            loop_state.next_task = "finish"

    def _run_mining(self, monitor: TrainingMonitor) -> None:
        if self.loop_state.round == 0 and self.settings.hem.start_rule > 1:
            self._restore_stage_one_model()
        self.start_mining_round(self.evaluate_train_split())
        monitor.write_scalar("hem/mean_loss", self.loop_state.mean_losses[-1], self.loop_state.step)

    def _restore_stage_one_model(self) -> None:
        """Restores the weights that stage one selected, and resets `best_map` so that a mined model replaces them.

        The optimizer's state and the learning rate schedule continue unchanged.
        """
        variables, step = self._load_best_checkpoint()
        if step != self.loop_state.step:
            logger.info(f"Mining starts from the best checkpoint of stage one, at step {step}.")
            ema_variables = {name: variables[name] for name in self.state.average}
            self.state = self.sharding.replicate_state(self.state._replace(variables=variables, average=ema_variables))
        self.loop_state.best_map = -1.0

    def _sample_scan_indices(self) -> list[int]:
        return hem.sample_scan_indices(len(self.train_scans), self.settings.hem.sample)

    def evaluate_train_split(self) -> Iterable[EvalOutput]:
        """Returns the losses and detections of the train scans that `hem.sample` selects."""
        return self.eval_loop(self.state.inference_variables, self.train_scans, "ranking", self._sample_scan_indices())

    def start_mining_round(self, outputs: Iterable[EvalOutput]) -> None:
        """Builds the next round's training set, or finishes the run if the mean loss has stopped decreasing.

        Args:
          outputs: from `evaluate_train_split`.
        """
        loop_state = self.loop_state
        settings = self.settings.hem
        records = self.train_scans.records
        sampled_indices = self._sample_scan_indices()
        losses = []
        hardness_values = []
        error_regions = []
        for index, (loss_terms, detections) in zip(sampled_indices, outputs, strict=True):
            losses.append(sum(loss_terms.values()))
            hardness_values.append(float(settings.ranking.hardness(records[index], loss_terms, detections)))
            if settings.regions and settings.mode != "control":
                error_regions += hem.find_error_regions(
                    index, records[index], detections, only_if_empty=bool(self._empty_scan_indices)
                )

        mean_loss = float(np.mean(losses))
        loop_state.mean_losses.append(mean_loss)
        if not hem.is_loss_improving(loop_state.mean_losses, settings.patience):
            logger.info(f"Mining stops: the mean train loss, {mean_loss:.4f}, is no longer decreasing.")
            loop_state.next_task = "finish"
            return

        scan_ids = [records[index].id for index in sampled_indices]
        order = hem.rank_scans(scan_ids, hardness_values)
        ranking = hem.insert_unranked_scans([sampled_indices[position] for position in order], len(records))
        ratio = 0 if settings.mode == "control" else settings.ratio
        hard_count = hem.count_hard_scans(len(records), ratio)
        loop_state.round += 1
        loop_state.phase_start = loop_state.step
        loop_state.next_task = "train"
        loop_state.scan_indices = hem.build_mined_indices(ranking, ratio, exchange=settings.mode == "exchange")
        loop_state.regions = hem.select_hard_regions(error_regions, len(sampled_indices))

        ranked_losses = [(scan_ids[position], losses[position]) for position in order]
        distributed.run_on_primary(
            lambda: self.run_directory.write_ranking(loop_state.round, ranked_losses, hard_count)
        )
        logger.info(
            f"Mining round {loop_state.round}: mean loss {mean_loss:.4f}, {hard_count} hard scans, "
            f"{len(loop_state.regions)} hard regions."
        )

    def _build_model_card(self, step: int) -> ModelCard:
        data = self.settings.data
        return ModelCard(
            model=self.model_settings,
            classes=data.classes,
            single_class=data.single_class,
            holdout_subjects=data.holdout_subjects,
            input_hw=self.canvas_hw,
            intensity_rule=data.intensity_rule,
            split_rule=data.split_rule,
            step=step,
            stored_kernels=self.settings.train.stored_kernels,
            max_pfa=self.settings.eval.max_pfa,
            trained_on=self.train_fingerprints,
        )
