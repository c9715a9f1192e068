"""Every public call through every interface, at three sizes, beside its fastest peer."""
