"""An OTLP client that tells what became of each batch. Importing it loads no gRPC or HTTP library."""

from otel_rl_exporters.otlp.answer import Answer
from otel_rl_exporters.otlp.client import OtlpClient
from otel_rl_exporters.otlp.destination import Destination, Protocol, find_destination
from otel_rl_exporters.otlp.variables import HEADER_VARIABLES

__all__ = ["HEADER_VARIABLES", "Answer", "Destination", "OtlpClient", "Protocol", "find_destination"]
