"""Constructs the summarization workers."""

from context.summarization.worker import WORKER_COUNT, Summarizer
from reach_common.services import Services
from routing.dispatcher import Dispatcher
from routing.lifecycle import RelayLifecycle
from routing.observability.recorder import Recorder
from routing.table import RoutingTable


def add_services(services: Services) -> None:
    summarizer = Summarizer(services.get(RoutingTable), services.get(Dispatcher), services.get(Recorder).sampler)
    services.add(summarizer)
    services.get(RelayLifecycle).background_steps += [summarizer.process_next_batch] * WORKER_COUNT
