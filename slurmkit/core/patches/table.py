"""Every private name of another library that slurmkit patches or relies on, and the versions known to fit.

Every Python process of a job imports this, so it imports little. A need is written in one of these ways:

    module:Name.attribute       It exists.
    root.attribute              The same, on an object that the caller passes as `root=`.
    ...method(a, b, *, c)       It can be called so, and its first parameters have these names.
    ...method(a, *, c, ...)     The same, but it may require more, which a wrapper passes on.
    one or other or nothing     The first of these that exists must fit.
"""

from typing import NamedTuple

# By the library's name for pip: the oldest and the newest version known to fit.
KNOWN_VERSIONS = {
    "accelerate": ("1.10.1", "1.16.0"),
    "datasets": ("4.0.0", "5.2.0"),
    "deepspeed": ("0.17.0", "0.20.3"),
    "huggingface-hub": ("0.34.0", "2.8.0"),
    "hydra-core": ("1.3.8", "1.3.8"),
    "lightning": ("2.4.0", "2.6.6"),
    "python": ("3.10", "3.13"),
    "submitit": ("1.5.4", "1.5.4"),
    "torch": ("2.6.0", "2.13.0"),
    "transformers": ("4.56.0", "5.27.1"),
}


class Patch(NamedTuple):
    library: str
    purpose: str  # Completes "slurmkit cannot ...".
    needs: tuple[str, ...] = ()


# A script asks for these by using a Loop, Batches or a callback. A misfit stops it before its first step.

_EVERY_TRAINER = (
    "transformers:Trainer.get_batch_samples(self, epoch_iterator, ...)",
    "transformers:Trainer.get_resumed_dataloader(self, dataloader, num_batches) or "
    "transformers.trainer:skip_first_batches(dataloader, num_batches)",
    "transformers:Trainer.training_step",
    "transformers:Trainer._evaluate",
    "transformers:Trainer._save_checkpoint",
    "transformers:Trainer.store_flos(self)",
    "transformers:Trainer.train(self, resume_from_checkpoint)",
)
TRAINER = Patch(
    "transformers",
    "resume a Trainer",
    (
        "transformers:Trainer.set_initial_training_values(self, args, dataloader)",
        "transformers:Trainer._init_training_state",
        "transformers:Trainer._run_epoch(self, *, epoch, train_dataloader, steps_in_epoch, "
        "resume_from_checkpoint, epochs_trained, steps_trained_in_current_epoch, start_time, ...)",
        "transformers:Trainer._finalize_training(self, trial, num_train_samples, start_time)",
        *_EVERY_TRAINER,
    ),
)
OLDER_TRAINER = Patch(
    "transformers",
    "resume a Trainer",
    (
        "transformers:Trainer.set_initial_training_values(self, args, dataloader, total_train_batch_size)",
        "transformers:Trainer._inner_training_loop",
        "transformers:Trainer._maybe_log_save_evaluate(self, tr_loss, ...)",
        "transformers:Trainer._load_best_model(self)",
        *_EVERY_TRAINER,
    ),
)
TRAINER_SUMS = Patch(
    "transformers",
    "restore a Trainer's running loss",
    ("trainer._tr_loss", "trainer._total_loss_scalar", "trainer._globalstep_last_logged"),
)
LIGHTNING = Patch(
    "lightning",
    "resume a Lightning Trainer",
    (
        "trainer._accelerator_connector.cluster_environment",
        "trainer._signal_connector.register_signal_handlers()",
        "trainer._checkpoint_connector._restore_modules_and_callbacks(checkpoint_path)",
        "trainer._checkpoint_connector.dump_checkpoint(weights_only)",
        "fit_loop.run()",
        "fit_loop.on_run_start()",
        "fit_loop.on_advance_start()",
        "fit_loop.on_iteration_done() or fit_loop._restarting",
        "fit_loop._load_combined_loader_states()",
        "fit_loop._combined_loader",
        "fit_loop._data_fetcher",
        "epoch_loop.run(data_fetcher)",
        "epoch_loop.on_run_start(data_fetcher)",
        "epoch_loop.advance(data_fetcher)",
        "epoch_loop.on_iteration_done() or epoch_loop._restarting",
        "epoch_loop._is_training_done",
        "epoch_loop._results",
        "epoch_loop._num_ready_batches_reached()",
        "epoch_loop.batch_progress.load_state_dict(state_dict)",
        "epoch_loop.batch_progress.current.ready",
        "epoch_loop.val_loop.run",
        "epoch_loop.val_loop.on_iteration_done() or epoch_loop.val_loop._restarting",
        "epoch_loop.val_loop._combined_loader",
    ),
)
LIGHTNING_FETCHER = Patch(
    "lightning",
    "follow Lightning's place in the data",
    ("fetcher.combined_loader", "fetcher.iterator", "fetcher.batches", "fetcher.fetched", "fetcher.done"),
)
ACCELERATE = Patch(
    "accelerate",
    "tell when gradients are being added up",
    ("gradients.sync_gradients", "gradients.num_steps"),
)
ACCELERATE_LOADER = Patch(
    "accelerate", "find a prepared loader's place again", ("loader.set_epoch(epoch)", "loader.end()")
)
ACCELERATE_LAUNCH = Patch(
    "accelerate",
    "tell `accelerate launch` of the job's nodes",
    tuple(
        f"accelerate.commands.launch:{name}(args)"
        for name in ("launch_command", "simple_launcher", "deepspeed_launcher")
    ),
)
LIGHTNING_SUMS = Patch(
    "lightning",
    "restore the sums behind self.log",
    (
        "trainer._logger_connector._callback_metrics",
        "trainer._logger_connector._first_loop_iter",
        "result._Metadata(fx, name, *, on_epoch, metric_attribute)",
        "result._Sync(*, fn, _should, rank_zero_only)",
        "result._ResultMetric(metadata, *, is_tensor)",
    ),
)
_DEEPSPEED_FILES = "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine:TorchCheckpointEngine"
DEEPSPEED_FILES = Patch(
    "deepspeed",
    "save a DeepSpeed engine",
    (
        f"{_DEEPSPEED_FILES}.create",
        f"{_DEEPSPEED_FILES}.makedirs(self, path, exist_ok)",
        f"{_DEEPSPEED_FILES}.save(self, state_dict, path)",
        f"{_DEEPSPEED_FILES}.load(self, path, map_location)",
        "deepspeed:DeepSpeedEngine._copy_recovery_script or nothing",
        "deepspeed:DeepSpeedEngine._write_latest_tag or nothing",
        "engine.checkpoint_engine",
        "engine.zero_elastic_checkpoint()",
        "engine.zero_nvme_offload_optimizer()",
        "engine.zero_offload_param()",
    ),
)
DEEPSPEED_RESUME = Patch(
    "deepspeed",
    "resume a DeepSpeed engine",
    (
        "deepspeed:DeepSpeedEngine.save_checkpoint(self, save_dir, *, tag, save_latest)",
        "deepspeed:DeepSpeedEngine.load_checkpoint(self, load_dir, *, tag)",
        "deepspeed:DeepSpeedEngine.load_module_state_dict(self, *, checkpoint, ...)",
        "deepspeed:DeepSpeedEngine._get_all_ckpt_names(self, checkpoints_path, tag)",
        "deepspeed:DeepSpeedEngine._load_zero_checkpoint",
        "engine.save_zero_checkpoint",
        "engine.save_non_zero_checkpoint",
        "engine.param_names",
    ),
)
DDP_BUCKETS = Patch(
    "torch",
    "resume DDP bit for bit on three ranks or more",
    ("ddp.reducer.prepare_for_backward", "ddp.reducer._rebuild_buckets", "ddp._has_rebuilt_buckets"),
)
DDP_JOIN = Patch("torch", "follow DDP's join()", ("ddp._join_config.enable",))
DTENSOR = Patch("torch", "copy a sharded model to host memory", ("tensor._spec", "tensor._local_tensor"))
FINITE_CHECK = Patch("torch", "check that the weights are finite", ("torch:_foreach_norm",))
DATA_LOADER = Patch("torch", "find a DataLoader's place again", ("loader._iterator", "loader._index_sampler"))
STREAM = Patch(
    "datasets",
    "find a stream's place again",
    (
        "datasets.iterable_dataset:BufferShuffledExamplesIterable",
        "stream._ex_iterable",
        "stream._starting_state_dict",
        "stream._distributed",
    ),
)

# A range of nodes asks for these.

_KEEPING_BATCH = "keep the global batch size on any number of nodes"
DEEPSPEED_BATCH = Patch(
    "deepspeed", _KEEPING_BATCH, ("module.DeepSpeedConfig._configure_train_batch_size(self)",)
)
TRAINER_BATCH = Patch("transformers", _KEEPING_BATCH, ("module.TrainingArguments.__post_init__(self)",))
TRAINER_DEEPSPEED_BATCH = Patch(
    "transformers", _KEEPING_BATCH, ("module.HfTrainerDeepSpeedConfig.trainer_config_process(self, args)",)
)
ACCELERATE_BATCH = Patch(
    "accelerate",
    _KEEPING_BATCH,
    ("module.Accelerator.prepare_data_loader", "module.Accelerator.split_batches"),
)
LIGHTNING_BATCH = Patch(
    "lightning", _KEEPING_BATCH, ("module.Trainer.__init__(self, *, accumulate_grad_batches, num_nodes)",)
)

# Nobody asks for these. A misfit or a failure gives a warning, and the script goes on without the patch.

FILE_LAYOUT = Patch("torch", "save this state in the background")
SHARD_FILES = Patch(
    "torch",
    "save a sharded model in the background",
    ("torch.distributed.checkpoint.filesystem:_StorageInfo(relative_path, offset, length)",),
)
GLOO_ADDRESS = Patch(
    "torch", "choose gloo's network interface", ("torch.distributed.distributed_c10d:_get_default_store()",)
)
END_OF_SCRIPT = Patch("python", "tell when the script has ended", ("threading:_shutdown",))
GPU_CHECK = Patch("torch", "check that torch sees the job's GPUs")
FLIGHT_RECORDER = Patch(
    "torch",
    "read the record of collectives in a hang",
    ("torch.distributed.distributed_c10d:_world.pg_group_ranks",),
)
TORCH_STEPS = Patch(
    "torch",
    "count the script's steps",
    (
        "torch.optim.optimizer:register_optimizer_step_pre_hook(hook)",
        "torch.optim.optimizer:register_optimizer_step_post_hook(hook)",
    ),
)
FIRST_STEP = Patch("torch", "tell whether the script has resumed from its own checkpoint")
DEEPSPEED_STEPS = Patch(
    "deepspeed", "count the engine's steps", ("deepspeed.runtime.engine:DeepSpeedEngine.step(self)",)
)
HYDRA = Patch(
    "hydra-core",
    "keep one output folder for a Hydra program",
    ("hydra.core.utils:setup_globals()", "hydra.core.utils:run_job(task_function, config, job_dir_key, ...)"),
)
HYDRA_RESULT = Patch("hydra-core", "hand the task function's result to the sweeper")
SUBMITIT_EXPORT = Patch(
    "submitit",
    "have TorchDistributedEnvironment use this job's ranks",
    ("submitit.helpers:TorchDistributedEnvironment.export(self, set_cuda_visible_devices, overwrite)",),
)
_PINNING = "keep models at the revision that the run began with"
HUB_FILES = Patch(
    "huggingface-hub",
    _PINNING,
    (
        "huggingface_hub.file_download:hf_hub_download(repo_id, filename, *, revision, repo_type, cache_dir)",
        "huggingface_hub.file_download:try_to_load_from_cache(repo_id, filename, *, revision, cache_dir)",
    ),
)
HUB_SNAPSHOTS = Patch(
    "huggingface-hub",
    _PINNING,
    ("huggingface_hub._snapshot_download:snapshot_download(repo_id, *, revision, local_files_only)",),
)
HUB_REVISIONS = Patch(
    "huggingface-hub",
    _PINNING,
    ("huggingface_hub.hf_api:HfApi.resolve_revision(self, repo_id, *, revision) or nothing",),
)
DATASET_BUILDER = Patch(
    "datasets",
    "make sure that load_dataset gives the revision and config that it was asked for",
    (
        "datasets.load:load_dataset_builder(path, name, data_dir, data_files, cache_dir, *, revision)",
        "datasets.packaged_modules:_PACKAGED_DATASETS_MODULES",
        "datasets.packaged_modules.cache.cache:Cache(*, repo_id, dataset_name, config_name, version, hash)",
        "datasets.config:HF_HUB_OFFLINE",
    ),
)
