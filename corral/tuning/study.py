"""A search's Optuna study, which is stored in the search's folder.

`study.db` is Optuna's SQLite storage. Each change is a transaction, so a kill damages nothing.
Optuna's journal file would not do: a kill can leave its lock file behind, or half of a line.

`trials.json` is a copy for people and scripts. A folder that has only that file, as release 0.2.0
left it, gets its database from the file.

Threads: only the thread that opened a study may use it.
"""

import logging
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from corral.tuning.pruner import MEASUREMENTS, CautiousPruner, measurements_of
from corral.tuning.ranges import Range
from corral.tuning.records import Measurement, SearchRecord, State, TrialRecord
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import move, write_atomically
from trainer_service.core.scoring.confidence import Estimate

log = logging.getLogger(__name__)

_DATABASE_FILE = "study.db"
_RECORD_FILE = "trials.json"
_STUDY_NAME = "corral"
_RANDOM_TRIALS = 5  # Optuna draws at random until this many trials have results.

# The names of user attributes
_SEARCH = "search"  # of the study: a `SearchRecord` without its trials
_SHARES = "shares"  # of the study, since Optuna lets nothing change a finished trial
_ERROR = "error"  # of a trial

_OPTUNA_STATES: dict[State, TrialState] = {
    "unfinished": TrialState.RUNNING,
    "finished": TrialState.COMPLETE,
    "stopped early": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}
_STATES = {optuna_state: state for state, optuna_state in _OPTUNA_STATES.items()}


class Study:
    """Chooses the values of each new trial, and stores what becomes of every trial."""

    def __init__(self, storage: RDBStorage, search: SearchRecord, record_file: Path) -> None:
        # With the search's own seed, a resumed search would draw its first values again.
        sampler_seed = (search.seed + len(search.trials)) % 2**32
        self._study = optuna.load_study(
            study_name=_STUDY_NAME,
            storage=storage,
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=sampler_seed),
            pruner=CautiousPruner(),
        )
        self._ranges = search.ranges
        self._record_file = record_file
        self._unfinished: dict[str, optuna.Trial] = {}  # by name
        _store_search(self._study, search)

        study_id = storage.get_study_id_from_name(_STUDY_NAME)
        for stored in self._study.get_trials(states=[TrialState.RUNNING]):
            trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, stored.number)
            self._take_up(optuna.Trial(self._study, trial_id))
        self._write_record()

    def record(self) -> SearchRecord:
        return _record_of(self._study)

    def trial(self, name: str) -> TrialRecord:
        return next(trial for trial in self.record().trials if trial.name == name)

    def ask(self) -> TrialRecord:
        """Add a trial, with values that Optuna chooses."""
        name = self._take_up(self._study.ask())
        self._write_record()
        return self.trial(name)

    def report(self, name: str, measurement: Measurement) -> bool:
        """Store a measurement, and return whether it has finished the trial or pruned it."""
        trial = self._unfinished[name]
        earlier = measurements_of(self._study.trials[trial.number])
        if earlier and measurement.stage <= earlier[-1].stage and not measurement.is_final:
            return False  # A resumed trial repeats the stages since its last checkpoint.
        trial.set_user_attr(MEASUREMENTS, [each.model_dump() for each in (*earlier, measurement)])
        if measurement.is_final:
            self._tell(name, TrialState.COMPLETE, measurement.objective)
            return True
        trial.report(measurement.objective, measurement.stage)
        if trial.should_prune():
            self._tell(name, TrialState.PRUNED)
            return True
        return False

    def fail(self, name: str, error: str) -> None:
        self._unfinished[name].set_user_attr(_ERROR, error)
        self._tell(name, TrialState.FAIL)

    def set_shares(self, shares: Mapping[str, Estimate]) -> None:
        """Store the result of the finals, by the trials' names."""
        self._study.set_user_attr(_SHARES, dict(shares))
        self._write_record()

    def _take_up(self, trial: optuna.Trial) -> str:
        """Draw each value that the trial does not have yet, and return the trial's name."""
        for searched in self._ranges:
            _suggest(trial, searched)
        name = _trial_name(trial.number)
        self._unfinished[name] = trial
        return name

    def _tell(self, name: str, state: TrialState, objective: float | None = None) -> None:
        self._study.tell(self._unfinished.pop(name), objective, state)
        self._write_record()

    def _write_record(self) -> None:
        try:
            write_atomically(self._record_file, self.record().model_dump_json(indent=2).encode())
        except OSError as error:  # On Windows, a program that shows the file may lock it.
            log.warning("Cannot update %s: %s.", self._record_file, error.strerror)


def read_search(folder: Path) -> SearchRecord:
    """Read the search that a folder holds, or raise `CorralError`."""
    database = folder / _DATABASE_FILE
    record_file = folder / _RECORD_FILE
    if database.exists():
        try:
            with _connect(database) as storage:
                return _record_of(optuna.load_study(study_name=_STUDY_NAME, storage=storage))
        except Exception as error:  # SQLite, SQLAlchemy, Optuna and pydantic each have their own.
            cause = str(error).partition("\n")[0]
            raise CorralError(
                f"{database} is damaged or cannot be read: {cause}. If you delete the file, "
                f"--resume takes the trials from {_RECORD_FILE}."
            ) from None
    try:
        return SearchRecord.model_validate_json(record_file.read_bytes())
    except OSError as error:
        raise CorralError(
            f"There is no search to resume: {record_file}: {error.strerror}."
        ) from None
    except ValueError:
        raise CorralError(f"{record_file} is damaged.") from None


@contextmanager
def open_study(folder: Path, search: SearchRecord) -> Iterator[Study]:
    """Open a folder's study. If the folder has none yet, make one with the trials of `search`."""
    database = folder / _DATABASE_FILE
    if not database.exists():
        _create_database(database, search)
    with _connect(database) as storage:
        yield Study(storage, search, folder / _RECORD_FILE)


@contextmanager
def _connect(database: Path) -> Iterator[RDBStorage]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # The path stays out of the URL, in which characters such as ? and % have a meaning.
    with closing(sqlite3.connect(database)) as connection:
        storage = RDBStorage("sqlite://", engine_kwargs={"creator": lambda: connection})
        try:
            yield storage
        finally:
            storage.engine.dispose()


def _create_database(database: Path, search: SearchRecord) -> None:
    """Fill the database under another name, so that a kill never leaves half of a study."""
    partial = database.with_name(f".{database.name}.partial")
    partial.unlink(missing_ok=True)
    with _connect(partial) as storage:
        study = optuna.create_study(study_name=_STUDY_NAME, storage=storage, direction="maximize")
        _store_search(study, search)
        study.add_trials(_to_optuna(trial, search.ranges) for trial in search.trials)
        shares = {trial.name: trial.share for trial in search.trials if trial.share}
        study.set_user_attr(_SHARES, shares)
    move(partial, database)


def _store_search(study: optuna.Study, search: SearchRecord) -> None:
    study.set_user_attr(_SEARCH, search.model_dump(mode="json", exclude={"trials"}))


def _record_of(study: optuna.Study) -> SearchRecord:
    search = study.user_attrs[_SEARCH]
    shares = study.user_attrs[_SHARES]
    # A kill can come between the draws of a trial's values. `Study` then draws the rest.
    drawn = [trial for trial in study.trials if len(trial.params) >= len(search["ranges"])]
    return SearchRecord(**search, trials=[_from_optuna(trial, shares) for trial in drawn])


def _from_optuna(trial: FrozenTrial, shares: Mapping[str, Estimate]) -> TrialRecord:
    name = _trial_name(trial.number)
    measurements = measurements_of(trial)
    return TrialRecord(
        name=name,
        values=trial.params,
        state=_STATES[trial.state],
        progress=measurements[-1] if measurements else None,
        error=trial.user_attrs.get(_ERROR, ""),
        share=shares.get(name),
    )


def _to_optuna(trial: TrialRecord, ranges: Sequence[Range]) -> FrozenTrial:
    measurements = [trial.progress] if trial.progress else []
    objective = None
    if trial.state in ("finished", "stopped early"):
        objective = (trial.progress or Measurement()).objective
    return optuna.trial.create_trial(
        state=_OPTUNA_STATES[trial.state],
        value=objective,
        params=trial.values,
        distributions={searched.key: _distribution(searched) for searched in ranges},
        intermediate_values={each.stage: each.objective for each in measurements},
        user_attrs={
            MEASUREMENTS: [each.model_dump() for each in measurements],
            _ERROR: trial.error,
        },
    )


def _trial_name(number: int) -> str:
    return f"trial-{number + 1}"


def _distribution(searched: Range) -> BaseDistribution:
    if searched.bounds is None:
        return CategoricalDistribution(searched.choices)
    low, high = searched.bounds
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, log=searched.is_logarithmic)
    return FloatDistribution(low, high, log=searched.is_logarithmic)


def _suggest(trial: optuna.Trial, searched: Range) -> None:
    match _distribution(searched):
        case CategoricalDistribution(choices=choices):
            trial.suggest_categorical(searched.key, choices)
        case IntDistribution(low=low, high=high, log=log):
            trial.suggest_int(searched.key, low, high, log=log)
        case FloatDistribution(low=low, high=high, log=log):
            trial.suggest_float(searched.key, low, high, log=log)
