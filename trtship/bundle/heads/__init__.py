"""The heads that a manifest can describe. Each task has one module, whose heads are registered in `Head`."""

from trtship.bundle.heads.classification import MultiLabelHead
from trtship.bundle.heads.detection import AnchorHead, DecodedBoxHead, DflHead
from trtship.bundle.heads.raw import RawHead

Head = AnchorHead | DflHead | DecodedBoxHead | MultiLabelHead | RawHead
