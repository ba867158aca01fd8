\set key permute(random_zipfian(0, 9999, 1.0011), 10000) + 1
SELECT * FROM records WHERE key = :key;
UPDATE records SET field = repeat('z', 100) WHERE key = :key;
