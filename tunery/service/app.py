"""The HTTP application."""

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer

from tunery.core.version import __version__
from tunery.service import compile_routes, info_routes, job_routes, log_routes, upload_routes
from tunery.service.access import Gate
from tunery.service.context import Service
from tunery.service.dashboard import routes as dashboard_routes
from tunery.service.dashboard.files import serve_files
from tunery.service.errors import documented, install_handlers
from tunery.service.metrics import Metrics, Timed


def create_app(service: Service, token: str | None, read_token: str | None = None) -> FastAPI:
    app = FastAPI(
        title="Tunery",
        version=__version__,
        summary="Send an operator, get a fast, verified kernel as a log that stock TVM applies.",
        responses=documented({422: "The request is invalid."}),
        # Gate does the checking. This only puts the scheme in the OpenAPI document.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # FastAPI's own page loads from a CDN
        redoc_url=None,
    )
    app.state.service, app.state.kept_code = service, {}
    app.add_middleware(
        Gate, token=token, read_token=read_token, body_limits=upload_routes.BODY_LIMITS
    )
    app.state.metrics = Metrics(service.store)
    app.add_middleware(Timed, metrics=app.state.metrics)
    install_handlers(app)
    for routes in (
        job_routes,
        upload_routes,
        compile_routes,
        log_routes,
        info_routes,
        dashboard_routes,
    ):
        app.include_router(routes.router)
    serve_files(app)
    return app
