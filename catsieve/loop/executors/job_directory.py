"""The job directory, which is the record of a calculation.

job.json     the job and its simulator settings
attempt-N/   one runner's claim, checkpoint and output
result.json  exists once the job has finished, and while it is paused
restart/     a paused job's wavefunctions
"""

import hashlib
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from catsieve.core.former_defaults import fill_former_defaults
from catsieve.core.jobs import Job, Result
from catsieve.core.records import read_record, write_record
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.settings import Settings, get_invariant_settings

JOB_FILE = "job.json"
RESULT_FILE = "result.json"
BACKUP_RESULT_FILE = "result.spare.json"
ATTEMPT_PREFIX = "attempt-"
MAX_LABEL_LENGTH = 60


def is_result_superseded(result: Result, job: Job) -> bool:
    """Return whether `result` paused before `job.max_force_calls`, so that `job` continues it."""
    return result.state == "paused" and result.force_calls < (job.max_force_calls or math.inf)


@dataclass(frozen=True)
class JobDirectory:
    """Reads and writes the job directory at `path`."""

    path: Path

    @classmethod
    def for_job(cls, job: Job, settings: Settings, campaign_directory: Path) -> JobDirectory:
        """Return the directory of `job` under `campaign_directory`, without creating it.

        Its name depends on the job's kind, name, formula, task and retry count, and on the `settings` that
        determine an energy. It does not depend on the starting geometry.
        """
        formula = job.atoms.get_chemical_formula()
        identity: list[object] = [job.role, job.name, formula, get_invariant_settings(settings)]
        if job.task:
            identity.append(job.task)
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        label = re.sub(r"[^A-Za-z0-9]+", "-", f"{job.role}-{job.name}")[:MAX_LABEL_LENGTH].strip("-")
        return cls(campaign_directory / "jobs" / digest[:2] / f"{label}-{digest[:16]}").for_retry(job.retry)

    @classmethod
    def find_all(cls, campaign_directory: Path) -> list[JobDirectory]:
        """Return every job directory under `campaign_directory`."""
        return [cls(path) for path in sorted(campaign_directory.glob("jobs/*/*/"))]

    def for_retry(self, retry: int) -> JobDirectory:
        """Return the sibling directory for retry number `retry` of this job; 0 gives the original."""
        original_name = re.sub(r"\.retry-\d+$", "", self.path.name)
        suffix = f".retry-{retry}" if retry else ""
        return JobDirectory(self.path.with_name(original_name + suffix))

    def write_job(self, job: Job, config: SimulatorConfig, settings: Settings | None = None) -> None:
        """Create the directory and job.json, and remove a paused result that `job` continues.

        A rebuild compares `settings` with the campaign's settings.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        record = {"job": job.to_record(), "simulator": config.model_dump(mode="json"), "settings": settings}
        write_record(self.path / JOB_FILE, record)
        if (result := self.read_result()) and is_result_superseded(result, job):
            for name in (RESULT_FILE, BACKUP_RESULT_FILE):
                (self.path / name).unlink(missing_ok=True)

    def read_job(self) -> tuple[Job, SimulatorConfig]:
        """Return the contents of job.json. Raises FileNotFoundError if it is missing or truncated."""
        record = read_record(self.path / JOB_FILE)
        if record is None:
            raise FileNotFoundError(f"no job in {self.path}: every worker needs the campaign's directory")
        job = Job.from_record(record["job"])
        return job, SimulatorConfig.model_validate(fill_former_defaults(record["simulator"]))

    def write_result(self, result: Result) -> None:
        """Write `result` to result.json, which marks the job as finished."""
        write_record(self.path / RESULT_FILE, result.to_record())

    def write_result_with_backup(self, result: Result) -> None:
        """Write `result` twice, because a crash of the file server can truncate a file."""
        self.write_result(result)
        with suppress(OSError):
            write_record(self.path / BACKUP_RESULT_FILE, result.to_record())

    def read_result(self, job: Job | None = None) -> Result | None:
        """Return the result, or None if there is no readable one, or if `job` continues it."""
        if not (self.path / RESULT_FILE).exists():
            return None
        record = read_record(self.path / RESULT_FILE) or read_record(self.path / BACKUP_RESULT_FILE)
        if record is None:
            return None
        result = Result.from_record(record)
        return None if job and is_result_superseded(result, job) else result

    def get_attempt_path(self, attempt_number: int) -> Path:
        """Return the directory of attempt `attempt_number`, counted from 1."""
        return self.path / f"{ATTEMPT_PREFIX}{attempt_number}"

    def list_attempts(self) -> list[Path]:
        """Return the attempt directories, oldest first."""
        suffixes = (path.name.removeprefix(ATTEMPT_PREFIX) for path in self.path.glob(f"{ATTEMPT_PREFIX}*"))
        attempt_count = max((int(suffix) for suffix in suffixes if suffix.isdigit()), default=0)
        return [self.get_attempt_path(number) for number in range(1, attempt_count + 1)]
