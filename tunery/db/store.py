"""The one way in to the database."""

from sqlalchemy.orm import sessionmaker

from tunery.db.engine import open_engine
from tunery.db.functions import Functions
from tunery.db.jobs import Jobs
from tunery.db.leases import Leases
from tunery.db.records import Records
from tunery.db.trials import Trials
from tunery.settings import Settings


class Store:
    def __init__(self, settings: Settings) -> None:
        self.engine = open_engine(settings.store_url)
        sessions = sessionmaker(self.engine, expire_on_commit=False)
        self.jobs = Jobs(sessions, settings)
        self.functions = Functions(sessions)
        self.leases = Leases(sessions, settings.lease_seconds)
        self.trials = Trials(sessions)
        self.records = Records(sessions)

    def close(self) -> None:
        self.engine.dispose()
