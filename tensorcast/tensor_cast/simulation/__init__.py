"""A discrete-event simulator of inference engines: requests in, a record of each request and each step out.

Decode steps between two events run in one go, so the work follows the number of requests and not of tokens.
"""

from tensor_cast.simulation.compiled import FOLDER

__path__.insert(0, str(FOLDER))
