"""Tools: validated calls to REST, GraphQL, SOAP, gRPC and SQL services, routed by the relay's dispatcher."""
