"""Classes that pydantic and attrs complete."""

import attrs
import pydantic


class Limits(pydantic.BaseModel):
    low: int = pydantic.Field(1, ge=0)


class Pydantic(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(validate_assignment=True)

    limits: Limits = pydantic.Field(default_factory=Limits)
    name: str | None = None
    _calls: int = pydantic.PrivateAttr(5)

    @pydantic.field_validator("name")
    @classmethod
    def upper(cls, name):
        return name.upper()

    @pydantic.computed_field
    @property
    def high(self) -> int:
        return self.limits.low + 1

    def predict(self, x):
        other = Pydantic(name="a", limits={"low": str(x)})
        try:
            Limits(low=-1)
        except pydantic.ValidationError:
            return other.model_dump(), self._calls, type(other.limits) is type(self.limits)


@attrs.frozen
class Size:
    width: int = attrs.field(default="2", converter=int)


@attrs.define
class Attrs:
    size: Size = attrs.Factory(Size)
    _depth: int = attrs.field(default=1, validator=attrs.validators.gt(0))

    def predict(self, x):
        other = attrs.evolve(self, depth=x, size=Size("5"))
        try:
            other._depth = 0
        except ValueError:
            return repr(other), attrs.asdict(other), other == self, len({Size(), Size()})


def models():
    return {"Pydantic": Pydantic(), "Attrs": Attrs()}
