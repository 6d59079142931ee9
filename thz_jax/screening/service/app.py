"""The FastAPI application and its routes.

A route's name is its OpenAPI `operationId`, and a router's tag groups its operations. Both are public.
"""

import uuid
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tfds_thz.errors import InputError
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.service import page_state, schemas
from thz_jax.screening.service.auth import make_auth_dependency
from thz_jax.screening.service.body_regions import build_body_svg_path
from thz_jax.screening.service.case_routes import create_case_router
from thz_jax.screening.service.errors import add_error_handlers, describe_errors
from thz_jax.screening.service.history_routes import create_history_router
from thz_jax.screening.service.request_handler import AttemptMiddleware, RequestHandler
from thz_jax.screening.service.settings import ServiceSettings

_STATIC_DIRECTORY = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def create_app(
    handler: RequestHandler, lane_reader: ScreeningLog, history_reader: ScreeningLog, settings: ServiceSettings
) -> FastAPI:
    """Returns the application. All routes but the static files and the OpenAPI document require authorization.

    Args:
      handler: handles the screening requests.
      lane_reader: a read-only connection to the log, for the queries that the operator's screen polls.
      history_reader: another one, for the queries whose cost grows with the log.
      settings: the service's settings.
    """
    app = FastAPI(
        title="thz-jax",
        summary="Screens a person's scans. Only status 200 with the verdict 'clear' means that nothing was detected.",
        version=version("thz-jax"),
        docs_url=None,  # Swagger UI and ReDoc load their scripts from the internet
        redoc_url=None,
        max_body_size=int(settings.max_mb * 1e6),
        generate_unique_id_function=lambda route: route.name,  # the method names of generated clients
    )
    add_error_handlers(app)
    app.add_middleware(AttemptMiddleware, handler=handler)
    protected_routers = (
        create_case_router(handler, lane_reader, history_reader),
        _create_page_state_router(handler, lane_reader, settings),
        create_history_router(history_reader),
        _create_operations_router(handler),
    )
    for router in protected_routers:
        app.include_router(
            router,
            dependencies=[Depends(make_auth_dependency(settings.token))],
            responses=describe_errors(401, 403),
        )
    app.include_router(_create_static_router())
    return app


def _create_operations_router(handler: RequestHandler) -> APIRouter:
    """Returns the routes for monitoring the service and reloading its model."""
    router = APIRouter(tags=["upkeep"])
    worker = handler.worker

    def describe_model() -> schemas.Model | None:
        loaded_model = worker.model_manager.current
        return schemas.Model.from_model_info(loaded_model.info) if loaded_model else None

    def describe_health() -> schemas.Health:
        return schemas.Health(
            ready=handler.is_ready,
            model=describe_model(),
            views=list(worker.model_manager.view_names),
            warnings=list(handler.get_warnings().values()),
        )

    @router.get(
        "/health", name="health", responses={503: {"model": schemas.Health, "description": "The service is not ready."}}
    )
    async def get_health(response: Response) -> schemas.Health:
        """Returns the readiness of the service, its model and its warnings."""
        health = describe_health()
        response.status_code = 200 if health.ready else 503
        return health

    @router.get("/metrics", name="metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Returns the metrics in the Prometheus text format."""
        if model := describe_model():
            worker.metrics.model.info({field_name: str(value) for field_name, value in model})
        content = worker.metrics.render_text(handler.is_ready, handler.get_warnings())
        return Response(content, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.post("/reload", responses=describe_errors(500))
    def reload_model() -> schemas.Health:
        """Reloads the model from its file, and responds once it is serving. On failure the current model is kept."""
        try:
            worker.model_manager.reload()
        except InputError as error:
            raise HTTPException(500, str(error)) from None
        return describe_health()

    return router


def _create_page_state_router(handler: RequestHandler, log: ScreeningLog, settings: ServiceSettings) -> APIRouter:
    """Returns the route that the operator's screen polls. It is internal, and not in the OpenAPI document."""
    router = APIRouter(include_in_schema=False)
    model_manager = handler.worker.model_manager
    instance_id = uuid.uuid4().hex  # after a restart, an equal log version can belong to another file

    @router.get("/screen")
    async def get_lane_state(selected: str | None = None) -> dict[str, Any]:
        is_ready = handler.is_ready
        if not is_ready:
            handler.attempt_tracker.end_clear()
        attempts = handler.attempt_tracker.get_live_attempts()
        state = await run_in_threadpool(page_state.build_lane_state, attempts, log, selected, settings.clear_s)
        loaded_model = model_manager.current
        return state | {
            "version": f"{instance_id}-{state['version']}",
            "ready": is_ready,
            "warnings": list(handler.get_warnings().values()),
            "model": loaded_model.info.model if loaded_model else None,
            "views": model_manager.view_names,
            "clear_s": settings.clear_s,
        }

    return router


def _create_static_router() -> APIRouter:
    """Returns the routes of the static files. They contain no data and need no token, so the page can ask for it."""
    router = APIRouter(include_in_schema=False)
    files = {file.name: file.read_bytes() for file in _STATIC_DIRECTORY.iterdir()}
    files["index.html"] = files["index.html"].replace(b"{body}", build_body_svg_path().encode())

    @router.get("/page/{name}")
    async def get_static_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=_MEDIA_TYPES.get(Path(name).suffix))

    @router.get("/")
    async def get_index() -> Response:
        return await get_static_file("index.html")

    return router
