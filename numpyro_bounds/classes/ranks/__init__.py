"""The paper's class: units keep their rank in the treatment, and effects may differ with it."""

from ...model.consistency import check_rows
from ..base import Fitted, ModelClass
from ..question import Question
from ..reasons import refuse_unless_shapes_help, require_overlap
from .limited import fit_limited
from .named import fit_named


class Ranks(ModelClass):
    name = "ranks"
    assumes = "units keep their rank in the treatment when its causes change"

    def applies(self, question: Question) -> bool:
        return question.graph.response and question.auto_guide is not None

    def fit(self, question: Question) -> Fitted:
        guide, structure = question.auto_guide, question.structure
        assert guide is not None
        check_rows(question.graph)
        require_overlap(question)
        if question.curvature is not None:
            key = self.name, structure.sites, guide.curved, guide.nodewise
            return question.evidence.once(key, lambda: fit_limited(question, guide))
        identified = structure.identifies(structure.count_functions(question.graph.features))
        if not identified:
            refuse_unless_shapes_help(question)
        return fit_named(question, guide, identified)
