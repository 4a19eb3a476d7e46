"""The thread that runs the engine's decoding steps for all clients."""

import sys
import threading
from collections.abc import Sequence
from queue import SimpleQueue

from tokentiming.decoding.request import Request
from tokentiming.engine.engine import Engine
from tokentiming.server.errors import ApiError
from tokentiming.server.jobs import Job
from tokentiming.server.metrics import Metrics

# A forward pass releases the GIL for each kernel. While another thread prepares a request, each of
# those hundreds of reacquisitions would take Python's default switch interval of 5 ms.
_SWITCH_INTERVAL_SECONDS = 5e-5


class Worker:
    def __init__(self, engine: Engine, model_name: str, max_queue: int) -> None:
        self.engine, self.metrics = engine, Metrics(engine.scheduler, model_name)
        self._max_queue = max_queue
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        self._admitted_jobs: list[Job] = []  # accessed only by the event loop
        self._job_queue = SimpleQueue[Job | None]()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def admit_job(self, choice_count: int) -> Job:
        """Reserve `choice_count` queue slots. The caller must start or finish the job."""
        if not self.is_alive:
            raise ApiError("The engine has stopped; restart the server.", status=503)
        self._admitted_jobs = [job for job in self._admitted_jobs if job.occupies_queue]
        if choice_count > self._max_queue:
            raise ApiError(f"n asks for more than the queue's {self._max_queue} slots.", "n")
        if choice_count + sum(job.choice_count for job in self._admitted_jobs) > self._max_queue:
            raise ApiError(
                f"The queue's {self._max_queue} slots are in use; try again shortly.",
                status=429,
                code="rate_limit_exceeded",
            )
        job = Job(choice_count, self.metrics)
        self._admitted_jobs.append(job)
        return job

    def start_job(self, job: Job, requests: Sequence[Request]) -> None:
        job.requests = requests
        self._job_queue.put(job)

    def stop_thread(self) -> None:
        self._job_queue.put(None)
        self._thread.join()

    def _run_loop(self) -> None:
        scheduler, jobs = self.engine.scheduler, list[Job]()
        while True:
            while not jobs or not self._job_queue.empty():
                if (new_job := self._job_queue.get()) is None:
                    return
                scheduler.submit_requests(new_job.requests)
                jobs.append(new_job)
            scheduler.run_until(
                lambda: not self._job_queue.empty() or any(map(Job.has_output, jobs))
            )
            for job in list(filter(Job.has_output, jobs)):
                job.deliver_output()
                if job.is_finished:
                    # If one choice failed, this cancels the others.
                    scheduler.cancel_requests(job.requests)
                    jobs.remove(job)
