"""nginx as a reverse proxy, set up as the manual says."""

from tests.support.servers.base import Server, program

_CONF = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    {temporary}
    server {{
        listen 127.0.0.1:{port};
        location {prefix}/ {{
            proxy_pass {upstream};
            proxy_set_header Host $http_host;
        }}
    }}
}}
"""


class Nginx(Server):
    def __init__(self, prefix, upstream):
        """nginx strips the prefix if `upstream` ends in a slash."""
        super().__init__()
        self._place = {"prefix": prefix, "upstream": upstream}

    def command(self):
        temporary = " ".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (self.folder / "nginx.conf").write_text(_CONF.format(port=self.port, temporary=temporary, **self._place))
        return [program("nginx", "nginx-light"), "-e", "stderr", "-p", self.folder, "-c", "nginx.conf"]
