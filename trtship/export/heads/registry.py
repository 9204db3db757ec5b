"""The head families, in the order that their candidates are verified."""

from trtship.export.heads.anchor_based import propose_anchor_heads
from trtship.export.heads.candidate import HeadProposer
from trtship.export.heads.dfl import propose_dfl_heads

HEAD_FAMILIES: tuple[HeadProposer, ...] = (propose_anchor_heads, propose_dfl_heads)
