"""Puts Laneway's gRPC services beside standard health and reflection."""

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from laneway.jobs.service import Jobs
from laneway.servers.grpc.admin import AdminService
from laneway.servers.grpc.handler import GrpcHandler
from laneway.servers.grpc.inference import InferenceService
from laneway.servers.grpc.jobs import JobService
from laneway.servers.grpc.standard import HealthService, ReflectionService
from laneway.serving.dispatcher import Dispatcher
from laneway.v1 import admin_pb2, inference_pb2, jobs_pb2

_MODULES = inference_pb2, jobs_pb2, admin_pb2, health_pb2, reflection_pb2


def add_services(
    handler: GrpcHandler, dispatcher: Dispatcher, jobs: Jobs, admin: AdminService
) -> HealthService:
    services = [each for module in _MODULES for each in module.DESCRIPTOR.services_by_name.values()]
    of_inference, of_jobs, of_admin, of_health, of_reflection = services
    names = [each.full_name for each in services]
    health, reflection = HealthService(["", *names[:3]]), ReflectionService(names)
    handler.add(of_inference, InferenceService(dispatcher))
    handler.add(of_jobs, JobService(jobs))
    handler.add(of_admin, admin, admin.let_in)
    handler.add(of_health, health, needs_key=False)
    # The newer version of reflection differs only in name.
    for name in (of_reflection.full_name, of_reflection.full_name.replace("v1alpha", "v1")):
        handler.add(of_reflection, reflection, needs_key=False, name=name)
    return health
