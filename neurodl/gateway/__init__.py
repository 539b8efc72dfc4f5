"""The gateway, through which every model call passes: it deduplicates, caches, batches, retries and limits requests.

A plugin subclasses `Backend`, and calls `site.run.service(Gateway).ask(backend, Questions(...))`.
"""

from neurodl.gateway.backend import Backend, Origin, PortableSpec, Reply, UsageTerms, redact_url
from neurodl.gateway.dispatch.budget import count_follow_up, record_usage
from neurodl.gateway.faults import BadInput, BadReply, Deferred, RowFault, Transient
from neurodl.gateway.questions import GatewayResults, Questions
from neurodl.gateway.service import Gateway

__all__ = [
    "Backend",
    "BadInput",
    "BadReply",
    "Deferred",
    "Gateway",
    "GatewayResults",
    "Origin",
    "PortableSpec",
    "Questions",
    "Reply",
    "RowFault",
    "Transient",
    "UsageTerms",
    "count_follow_up",
    "record_usage",
    "redact_url",
]
