import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.transform import Rotation, Slerp

from qcnn_jax.ops import rotations as ops
from tests.references import normal

P, Q = normal(0, 50, 4), normal(1, 50, 4)
IDENTITY = np.float32([1, 0, 0, 0])


def convert_to_scipy(q):
    return Rotation.from_quat(np.float64(q), scalar_first=True)


def create_quaternions(angle):
    """Returns 50 rotations by `angle`, about the coordinate axes and about random axes."""
    axes = np.float64(np.concatenate([np.eye(3), -np.eye(3), normal(2, 44, 3)]))
    vectors = angle * axes / np.linalg.norm(axes, axis=-1, keepdims=True)
    return np.float32(Rotation.from_rotvec(vectors).as_quat(scalar_first=True))


def compute_max_angle(actual, expected):
    return (convert_to_scipy(actual).inv() * expected).magnitude().max()


def assert_rotation_matrices(m):
    m = np.float64(m)
    assert abs(m @ m.swapaxes(-1, -2) - np.eye(3)).max() < 1e-6
    assert abs(np.linalg.det(m) - 1).max() < 1e-6


@pytest.mark.parametrize("t", [0.0, 0.3, 1.0])
def test_slerp_matches_scipy(t):
    pairs = np.stack([P, Q], axis=1)
    expected = Rotation.concatenate([Slerp([0, 1], convert_to_scipy(pair))(t) for pair in pairs])
    actual = ops.slerp(P, Q, t)
    assert compute_max_angle(actual, expected) < 1e-6
    np.testing.assert_allclose(np.linalg.norm(actual, axis=-1), 1, atol=1e-6)
    assert ((actual * P).sum(-1) > 0).all()


def test_slerp_broadcasts_and_extrapolates():
    t = np.float32([-0.5, 0.25, 2])
    start, end = convert_to_scipy(P[0]), convert_to_scipy(Q)
    for actual, fraction in zip(ops.slerp(P[0], Q, t[:, None]), t, strict=True):
        assert compute_max_angle(actual, start * (start.inv() * end) ** float(fraction)) < 2e-6


def test_geodesic_distance_matches_scipy_for_either_sign():
    expected = (convert_to_scipy(P).inv() * convert_to_scipy(Q)).magnitude()
    for sign in (1, -1):
        np.testing.assert_allclose(ops.geodesic_distance(P, sign * Q), expected, atol=1e-6)
        assert ops.geodesic_distance(P, sign * P).max() < 2e-7


@pytest.mark.parametrize("angle", [1e-20, 1e-7, 1e-4, 1e-2])
def test_small_angles_keep_their_relative_precision(angle):
    q, identity = create_quaternions(angle), np.tile(IDENTITY, (50, 1))
    np.testing.assert_allclose(ops.geodesic_distance(identity, q), angle, rtol=1e-5)
    halfway = convert_to_scipy(create_quaternions(angle / 2))
    assert compute_max_angle(ops.slerp(identity, q, 0.5), halfway) < 1e-5 * angle
    restored = ops.from_rotation_matrix(ops.to_rotation_matrix(q))
    assert compute_max_angle(restored, convert_to_scipy(q)) < 1e-5 * angle


@pytest.mark.parametrize("angle", [0, 1, 2, 3, np.pi - 1e-4, np.pi])
def test_matrix_conversions_match_scipy(angle):
    q = create_quaternions(angle)
    expected = convert_to_scipy(q)
    np.testing.assert_allclose(ops.to_rotation_matrix(-3 * q), expected.as_matrix(), atol=1e-6)
    actual = ops.from_rotation_matrix(np.float32(expected.as_matrix()))
    assert compute_max_angle(actual, expected) < 1e-6
    np.testing.assert_allclose(np.linalg.norm(actual, axis=-1), 1, atol=1e-6)
    assert (actual[:, 0] >= 0).all()


def test_random_rotations_are_uniform():
    q = ops.random_rotations(jax.random.key(0), (40, 50))
    assert q.shape == (40, 50, 4)
    np.testing.assert_allclose(np.linalg.norm(q, axis=-1), 1, atol=1e-6)
    rotations = convert_to_scipy(q.reshape(-1, 4))
    assert stats.kstest(rotations.magnitude(), lambda a: (a - np.sin(a)) / np.pi).pvalue > 0.01
    # Each coordinate of a uniformly distributed direction is uniform from -1 to 1.
    for entry in rotations.as_matrix().reshape(-1, 9).T:
        assert stats.kstest(entry, stats.uniform(-1, 2).cdf).pvalue > 0.001


def test_orthonormalize_frame_matches_scipy():
    vectors = normal(3, 50, 2, 3)
    expected = [
        Rotation.align_vectors(np.eye(3)[:2], pair, weights=[np.inf, 1])[0].as_matrix()
        for pair in np.float64(vectors)
    ]
    for scale in np.float32([1e-30, 1, 1e30]):
        np.testing.assert_allclose(ops.orthonormalize_frame(scale * vectors), expected, atol=2e-6)


@pytest.mark.parametrize("offset", [0, 1e-7, 1e-5])
def test_orthonormalize_frame_returns_rotations_for_degenerate_pairs(offset):
    first, second = normal(4, 2, 50, 3)
    for pair in ([first, offset * second - 3 * first], [0 * first, second], [first, 0 * second]):
        assert_rotation_matrices(ops.orthonormalize_frame(np.stack(pair, axis=1)))


def test_integrate_angular_velocity_recovers_a_coning_motion():
    # A spin about the body's x axis, which precesses about the fixed z axis.
    time = np.arange(200)[:, None]
    spin, precession = np.array([0.02, 0, 0]), np.array([0, 0, 0.01])
    expected = Rotation.from_rotvec(time * precession) * Rotation.from_rotvec(time * spin)
    velocity = spin + Rotation.from_rotvec(-time * spin).apply(precession)
    actual = ops.integrate_angular_velocity(np.float32([velocity, 0 * velocity]))
    assert compute_max_angle(actual[0], expected) < 2e-4
    np.testing.assert_array_equal(actual[1], np.tile(IDENTITY, (200, 1)))


def test_zero_is_the_identity():
    zero = np.zeros(4, np.float32)
    np.testing.assert_array_equal(ops.to_rotation_matrix(zero), np.eye(3))
    np.testing.assert_array_equal(ops.orthonormalize_frame(jnp.zeros((2, 3))), np.eye(3))
    np.testing.assert_array_equal(ops.slerp(zero, zero, 0.5), IDENTITY)
    assert ops.geodesic_distance(zero, IDENTITY) == 0


@pytest.mark.parametrize(
    ("function", "identity"),
    [
        (lambda pair: ops.slerp(pair[0], pair[1], 0.3), np.stack([IDENTITY] * 2)),
        (lambda pair: ops.geodesic_distance(pair[0], pair[1]), np.stack([IDENTITY] * 2)),
        (ops.integrate_angular_velocity, np.zeros((5, 3), np.float32)),
        (ops.to_rotation_matrix, IDENTITY),
        (ops.from_rotation_matrix, np.eye(3, dtype=np.float32)),
        (ops.orthonormalize_frame, np.eye(2, 3, dtype=np.float32)),
    ],
)
def test_gradients_are_finite_at_the_identity_and_at_zero(function, identity):
    gradient = jax.jit(jax.grad(lambda x: function(x).sum()))
    assert np.isfinite(gradient(identity)).all()
    assert np.isfinite(gradient(0 * identity)).all()


def test_slerp_has_the_right_derivative_at_equal_rotations():
    jacobian = jax.jit(jax.jacfwd(ops.slerp, argnums=1))(IDENTITY, IDENTITY, 0.25)
    np.testing.assert_allclose(jacobian, np.diag([0, 0.25, 0.25, 0.25]), atol=1e-6)


def test_wrong_shapes_are_rejected():
    with pytest.raises(ValueError, match=r"m must have shape \(\.\.\., 3, 3\), got \(50, 4\)"):
        ops.from_rotation_matrix(P)
    with pytest.raises(ValueError, match=r"vectors must have shape \(\.\.\., 2, 3\), got \(6,\)"):
        ops.orthonormalize_frame(jnp.ones(6))
    with pytest.raises(ValueError, match="last axis of 4"):
        ops.geodesic_distance(P, P[:, :3])
    with pytest.raises(ValueError, match=r"velocity must have shape .*, got \(50, 4\)"):
        ops.integrate_angular_velocity(P)
