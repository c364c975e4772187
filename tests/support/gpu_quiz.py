from typing import ClassVar

from support.quiz import Quiz


class OnGpu(Quiz):
    requires: ClassVar = {"gpu": 1}
