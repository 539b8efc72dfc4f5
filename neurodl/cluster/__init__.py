"""Runs functions on a Ray cluster. Ray itself is imported only when there is a task to send."""

from neurodl.cluster.actor_pool import ActorPool
from neurodl.cluster.connection import check_cluster
from neurodl.cluster.task_pool import TaskPool

__all__ = ["ActorPool", "TaskPool", "check_cluster"]
