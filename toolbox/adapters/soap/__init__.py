"""The SOAP adapter. `operation` and `codec` import zeep, so they load on first use."""
