import numpy as np
import pytest

from tunery.layouts import BLOCKS, POINTS, from_layout, to_layout


def test_each_element_lies_where_its_layout_says():
    image = np.arange(1, 1 + 2 * 9 * 7 * 1030).reshape(2, 9, 7, 1030)
    blocks, points = (to_layout(image, layout) for layout in (BLOCKS, POINTS))
    assert (blocks.shape, points.shape) == ((2, 2, 2, 33, 8, 2, 32, 2), (2, 9, 7, 2, 1024))
    assert blocks[1, 1, 1, 32, 0, 1, 5, 0] == points[1, 8, 6, 1, 5] == image[1, 8, 6, 1029]
    assert blocks[0, 0, 0, 1, 3, 0, 2, 1] == image[0, 3, 1, 34]
    for layout, tensor in ((BLOCKS, blocks), (POINTS, points)):
        assert np.count_nonzero(tensor) == image.size
        np.testing.assert_array_equal(from_layout(tensor, layout, image.shape), image)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: to_layout(np.zeros((4, 4, 4)), BLOCKS), "4 axes"),
        (lambda: to_layout(np.zeros((1, 1, 1, 1)), "nhwc"), "unknown layout"),
        (lambda: from_layout(np.zeros((1, 1, 1, 1, 1024)), POINTS, (1, 1, 1, 1025)), "has shape"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
