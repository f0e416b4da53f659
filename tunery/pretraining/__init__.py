"""Makes the cost model that ships in the package: `python -m tunery.pretraining FOLDER`."""
