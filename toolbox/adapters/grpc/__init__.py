"""The gRPC adapter. `client` and `codec` import grpc and protobuf, so they load on first use."""
