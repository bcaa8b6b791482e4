import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import inside, linear

import squall
from squall import L2, Linf
from squall.core.threats import unit
from squall.losses import margin
from squall.runtime.seeding import seeded


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([Linf, L2]),
    st.floats(0, 1),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    st.floats(1e-3, 1e3),
    st.integers(0, 99),
)
def test_starts_and_projections_are_allowed_and_allowed_points_stay(kind, eps, shape, scale, seed):
    threat = kind(eps)
    with seeded(seed):
        origin = (3 * torch.rand(shape) - 1).clamp(0, 1)
        start, projected = threat.start(origin), threat.project(origin + scale * torch.randn(shape), origin)
    assert inside(start, origin, threat)
    assert inside(projected, origin, threat)
    assert torch.allclose(threat.project(start, origin), start, atol=1e-5)


def test_the_l2_projection_spends_no_budget_on_clipped_pixels():
    origin = torch.tensor([1.0, 0.9, 0.2]).view(1, 1, 1, 3)
    projected = L2(0.5).project(origin + 1, origin)
    assert projected.flatten().tolist() == pytest.approx([1, 1, 0.2 + 0.24**0.5], abs=1e-5)


def test_each_image_may_have_its_own_radius():
    origin = torch.full((2, 1, 2, 2), 0.5)
    for kind in (Linf, L2):
        threat = kind(torch.tensor([0.1, 0.3]))
        assert threat.distance(threat.project(origin + 1, origin) - origin).tolist() == pytest.approx([0.1, 0.3])


def test_tiny_gradients_keep_their_direction():
    assert unit(torch.tensor([3e-30, 4e-30]).view(1, 1, 1, 2)).flatten().tolist() == pytest.approx([0.6, 0.8])
    assert not unit(torch.zeros(1, 1, 1, 2)).any()


@pytest.mark.parametrize(("eps", "message"), [(8, "did you mean 8/255"), (-1, "at least 0"), (float("nan"), "finite")])
def test_impossible_radii_are_refused(eps, message):
    with pytest.raises(squall.InputError, match=message):
        Linf(eps)


class TopRow(Linf):
    """Only the first row of pixels may change."""

    def distance(self, offsets):
        return super().distance(offsets).where(~offsets[:, :, 1:].flatten(1).any(1), torch.inf)

    def start(self, origin):
        return self.project(super().start(origin), origin)

    def project(self, point, origin):
        return torch.cat([super().project(point, origin)[:, :, :1], origin[:, :, 1:]], 2)


def test_a_threat_of_the_users_own_is_attacked_stored_and_told_from_its_parent(tmp_path):
    model, images, labels = linear(count=100)
    result = squall.audit(model, images, labels, threat=TopRow(0.1), out=tmp_path, effort="thorough")
    reach = 0.1 * model[1].weight.diff(dim=0)[0, :5].abs().sum()
    assert result.robust.value == pytest.approx(float((margin(model(images), labels) + reach < 0).float().mean()))
    assert (str(result.threat), result.threat.norm, result.trusted) == ("TopRow 0.1", "TopRow", True)
    assert "TopRow 0.1" in (tmp_path / "report.html").read_text()
    with pytest.raises(squall.InputError, match="threat was"):
        squall.audit(model, images, labels, threat=Linf(0.1), out=tmp_path, effort="thorough")
