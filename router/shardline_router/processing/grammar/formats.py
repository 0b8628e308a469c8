"""Gives patterns for the string formats that llguidance lacks, or for which it lets invalid strings through."""

# llguidance's own have a February 29 in every year, a year 0, leap seconds, and fractions that need never end.
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    "(([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
    "-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|([0-9]{{2}}{_LEAP}|{_LEAP}00)-02-29)"
)
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_MINUTE}:[0-5][0-9]([.][0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_HEX = "[0-9a-fA-F]"
_POINTER = "(/([^/~]|~[01])*)*"
_PLAIN = f"[a-zA-Z0-9._~!$&()*+,;=-]|%{_HEX}{{2}}"  # what any part of a URI may hold
_PATH = f"(/({_PLAIN}|[:@])*)*"
_SUFFIX = f"([?]({_PLAIN}|[:@/?])*)?(#({_PLAIN}|[:@/?])*)?"
_REFERENCE = (
    f"(([a-zA-Z][a-zA-Z0-9+.-]*:)?(//({_PLAIN})+(:[0-9]{{1,4}})?{_PATH}|/?(({_PLAIN}|@)+{_PATH})?)"
    f"|[a-zA-Z][a-zA-Z0-9+.-]*:({_PLAIN}|[:@])+{_PATH}){_SUFFIX}"
)
_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,24}"
_VARIABLE = "[a-zA-Z0-9_]+[*]?"
_TEMPLATE = rf"({_PLAIN}|[:@/?#]|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
# The common part of the dialects of regexes, with groups two deep.
_ATOM = r"[^\\^$|?*+()\[\]{}]|\\[dDwWsSnt\\^$.|?*+()\[\]{}/]|\[\^?(a-z|A-Z|a-f|A-F|[01]-9|\\[dws.]|[\w .,:@%+/])+-?\]"
_REPEAT = r"([?*+]|\{[0-9]{1,2},?\}|\{[0-3],([3-9]|[1-9][0-9])\})?"
_REGEX = rf"(({_ATOM}){_REPEAT}|[|^$])*"
for _ in range(2):
    _REGEX = rf"(({_ATOM}|\((\?:)?{_REGEX}\)){_REPEAT}|[|^$])*"

_SEXTET = "[A-Za-z0-9+/]"
_BASE64 = f"({_SEXTET}{{4}})*({_SEXTET}{{2}}==|{_SEXTET}{{3}}=)?"
# These are for contentEncoding. pydantic and OpenAPI name the first ones as formats.
ENCODINGS = {
    "base64": _BASE64,
    "base64url": _BASE64.replace("+/", "_-"),
    "base32": "([A-Z2-7]{8})*([A-Z2-7]{2}={6}|[A-Z2-7]{4}={4}|[A-Z2-7]{5}={3}|[A-Z2-7]{7}=)?",
    "base16": "([0-9A-F]{2})*",
}

_UUID = "[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}"
PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "uri-template": _TEMPLATE,
    "regex": _REGEX,
    "idn-hostname": f"{_LABEL}([.]{_LABEL}){{0,4}}",
    "byte": _BASE64,
    **{name: ENCODINGS[name] for name in ("base64", "base64url")},
} | {f"uuid{version}": _UUID.format(version) for version in range(1, 9)}  # pydantic's
# llguidance's name for each that it has. An international one gets its ASCII part.
BUILT_IN = {name: name for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri")} | {
    "idn-email": "email",
    "iri": "uri",
}
