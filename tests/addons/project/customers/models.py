from django_tenants.models import DomainMixin, TenantMixin


class Tenant(TenantMixin):
    auto_create_schema = False  # that would run only migrations, and these apps have none


class Domain(DomainMixin):
    pass
